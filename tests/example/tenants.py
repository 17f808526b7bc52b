"""The files of examples/tenants, and the checks of what its replicas log."""

import re
from collections import defaultdict
from itertools import pairwise

import attrs
import yaml

from tests.support.paths import CHECKOUT

FOLDER = CHECKOUT / "examples" / "tenants"
MANIFEST = (FOLDER / "manifest.yaml").read_text()
TENANTS = [f"tenant-{number}" for number in range(9)]

_STORED = r"stored (?P<tenant>\S+) (?P<end>\d+) with token (?P<token>\d+)"
_SYNCED = r"synced (?P<tenant>\S+) from (?P<start>.+) to (?P<end>.+) with token (?P<token>\d+)"


def manifest_objects(namespace):
    """Return the manifest's objects, moved to `namespace`."""
    return list(yaml.safe_load_all(MANIFEST.replace("namespace: shop", f"namespace: {namespace}")))


@attrs.frozen
class Step:
    """A stored event or a sync, which takes a tenant from `start` to `end`."""

    token: int
    start: str
    end: str
    process: object


def stored(outputs):
    """Return each tenant's `Step`s, given the lines that each process has printed."""
    return _steps(outputs, _STORED, lambda found: str(int(found["end"]) - 1))


def synced(outputs):
    return _steps(outputs, _SYNCED, lambda found: found["start"])


def _steps(outputs, pattern, start):
    steps = defaultdict(list)
    for process, lines in outputs.items():
        for found in filter(None, (re.search(pattern, line.text) for line in lines)):
            step = Step(int(found["token"]), start(found), found["end"], process)
            steps[found["tenant"]].append(step)
    return {tenant: sorted(each, key=lambda step: step.token) for tenant, each in steps.items()}


def check_nothing_is_lost_or_repeated(outputs, killed):
    """Each step starts where the one before it ended. Only a killed process's last is repeated."""
    for steps in stored(outputs), synced(outputs):
        for tenant in TENANTS:
            for last, step in pairwise(steps[tenant]):
                may_repeat = last.process == killed and step.process != killed
                allowed = {last.start, last.end} if may_repeat else {last.end}
                assert step.start in allowed, f"{tenant}: {step} follows {last}"
