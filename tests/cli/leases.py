"""The parts of a Lease that another candidate would have written."""

import json
import time

from aioleader._core.record import TERM_ANNOTATION, stamp


def spec(holder, *, acquired=0, renewed=0, duration=600, transitions=0):
    return {
        "holderIdentity": holder,
        "leaseDurationSeconds": duration,
        "acquireTime": stamp(time.time() - acquired),
        "renewTime": stamp(time.time() - renewed),
        "leaseTransitions": transitions,
    }


def claim(holder, term="t-1"):
    fields = {"v": 1, "term": term, "write": 1, "duration": 600, "holder": holder}
    return {TERM_ANNOTATION: json.dumps(fields)}
