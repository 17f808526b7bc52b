"""A write that the API server checks and does not store.

Admission policies, webhooks and quotas see only writes, so no read and no review of rights can
show that one of them would refuse an election's writes, change them, or slow them down.
"""

import time

import attrs

from aioleader._cli.doctor.findings import Finding, Verdict, speed_finding
from aioleader._cli.output import format_seconds
from aioleader._cli.retries import TIMEOUT, probing
from aioleader._core.errors import BackendError
from aioleader._core.lease.interference import alteration_error, altered_parts
from aioleader._core.record import Record, Spec, TermAnnotation, format_time
from aioleader._core.timing import Timing
from aioleader._core.wire import decode, encode
from aioleader._kube.client import Client
from aioleader.backends._kubernetes.store import LeaseStore

ATTEMPTS = 3

_SLOW_WRITE = (
    "If reads are faster, look for a slow etcd or a dead admission webhook: "
    "kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations"
)


async def check_write(client: Client, store: LeaseStore, name: str, timing: Timing) -> Finding:
    async def dry_run() -> float | None:
        """Return the write's duration, or `None` if the Lease changed after we read it."""
        record = _record_to_write(await store.read(name, timeout=TIMEOUT), timing)
        began = time.monotonic()
        reply = await client.request(
            "PUT",
            store.path(name),
            query={"dryRun": "All"},
            body=encode(record, name),
            timeout=TIMEOUT,
            expect=(409,),
        )
        if reply.status == 409:
            return None
        if altered := altered_parts(record, decode(reply.body)):
            raise alteration_error(altered, refused=True)
        return time.monotonic() - began

    for _ in range(ATTEMPTS):
        try:
            took = await probing(dry_run)
        except BackendError as error:
            timed_out = error.status in (None, 504) and not error.refused
            remedy = _SLOW_WRITE if timed_out else None
            return Finding("write", f"a dry run failed: {error}", Verdict.FAIL, remedy)
        if took is not None:
            detail = f"a dry run passed in {format_seconds(took)}"
            return speed_finding("write", detail, [took], timing, _SLOW_WRITE)
    detail = f"not checked, as the Lease changed during each of {ATTEMPTS} dry runs"
    return Finding("write", detail, Verdict.WARN, _SLOW_WRITE)


def _record_to_write(found: Record | None, timing: Timing) -> Record:
    """What the dry run writes: an acquisition if the Lease is free, or else the Lease unchanged.

    A proxy might drop the `dryRun` parameter, and the write must not end anyone's term even then.
    """
    if found and found.is_held:
        return found
    record, now = found or Record(), format_time(time.time())
    spec = Spec("aioleader-doctor", timing.lease_duration, now, now, record.spec.transitions)
    annotation = TermAnnotation("dry-run", 1, timing.lease_duration, spec.holder)
    return attrs.evolve(record, spec=spec, term_annotation=annotation)
