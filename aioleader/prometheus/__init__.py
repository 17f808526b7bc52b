"""Prometheus metrics of elections and shards."""

from weakref import WeakKeyDictionary

try:
    from prometheus_client import REGISTRY, CollectorRegistry
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"aioleader.prometheus needs the extra 'prometheus', as {error.name} is missing: in a "
        'checkout of aioleader, run pip install ".[prometheus]"',
        name=error.name,
    ) from error

from aioleader._election.election import Election, candidate_of
from aioleader.prometheus._metrics import Metrics
from aioleader.prometheus._recorders import ElectionRecorder, ShardsRecorder, lock
from aioleader.shards._replica import Replica
from aioleader.shards._shards import Shards, replica_of

__all__ = ["instrument"]

_registered: WeakKeyDictionary[CollectorRegistry, Metrics] = WeakKeyDictionary()


def instrument(election: Election | Shards, registry: CollectorRegistry = REGISTRY) -> None:
    """Export the metrics of `election` from now on, with its name as the label `name`.

    A registry takes any number of elections, and keeps none of them alive. Those of one name share
    their series, and a second call for the same election changes nothing.
    """
    with lock:
        if registry not in _registered:
            _registered[registry] = Metrics(registry)
        metrics = _registered[registry]
        participant = (
            replica_of(election) if isinstance(election, Shards) else candidate_of(election)
        )
        if not any(getattr(each, "metrics", None) is metrics for each in participant.observers):
            recorder = (
                ShardsRecorder(metrics, participant)
                if isinstance(participant, Replica)
                else ElectionRecorder(metrics, participant)
            )
            participant.observe(recorder)
            for job in list(participant.jobs.by_name.values()):
                recorder.job_changed(job)
