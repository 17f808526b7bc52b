"""A model of a replica of the first release, which knows neither saves, proofs nor ranks.

Its election is today's. It is blind to the newer annotations, and carries them along as it read
them. `tests/jobs` and `tests/failover` run the release itself.
"""

import attrs

from aioleader._core import messages as m
from aioleader._core.record import Record
from tests.simulation.replica import Replica
from tests.simulation.store import commit_of, later_annotations


class FirstRelease(Replica):
    keeps_saves = False

    def _step(self, event):
        match event:
            case m.Answered(request, Record() as record):
                event = m.Answered(request, _with_annotations_of(Record(), record))
            case m.Watched(Record() as record, version):
                event = m.Watched(_with_annotations_of(Record(), record), version)
        super()._step(event)

    def _put(self, record):
        read = commit_of(record).record if record.uid else Record()
        return super()._put(_with_annotations_of(read, record))


def _with_annotations_of(source, record):
    return attrs.evolve(record, **later_annotations(source))
