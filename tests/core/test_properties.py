"""Records, timings and names, on generated input."""

import json
import re
from datetime import datetime

import attrs
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from aioleader._core import names
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.record import Record, Spec, TermAnnotation, format_time
from aioleader._core.timing import INT32_MAX, Timing, backoff
from aioleader._core.wire import TERM_ANNOTATION, decode, encode

steady = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def maybe(strategy):
    return st.none() | strategy


def objects(keys, values):
    return st.dictionaries(st.sampled_from(keys), values)


text = st.text(max_size=8)
counts = st.integers(1, INT32_MAX)
walls = st.floats(0, 4e9) | st.integers(0, 4_000_000_000)
stamps = maybe(walls.map(format_time))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | text
junk = scalars | st.lists(scalars, max_size=2) | st.dictionaries(text, scalars, max_size=2)
records = st.builds(
    Record,
    spec=st.builds(Spec, maybe(text), maybe(counts), stamps, stamps, st.integers(0, INT32_MAX)),
    term_annotation=maybe(st.builds(TermAnnotation, text, counts, counts, text, maybe(text))),
    resign=maybe(text),
    uid=st.uuids().map(str),
    version=st.integers(1, 2**80),
    source=st.just({}),
)
claims = objects(["v", "term", "write", "duration", "holder"], junk | st.just(1)).map(json.dumps)
specs = objects(["holderIdentity", "leaseDurationSeconds", "renewTime", "leaseTransitions"], junk)
durations = maybe(st.integers(-1, 120) | st.floats(0, 120) | st.timedeltas() | junk)


@settings(steady, max_examples=200)
@given(records)
def test_a_record_survives_the_wire(record):
    assert decode(json.loads(json.dumps(encode(record, "billing")))) == record


@steady
@given(claims | text, specs)
@example("[" * 100_000, {})
@example('{"v":1,"term":"t","duration":1' + "0" * 5000 + "}", {})
def test_any_annotation_holds_the_lease_for_a_sane_time(annotation, spec):
    metadata = {"uid": "u", "resourceVersion": "1", "annotations": {TERM_ANNOTATION: annotation}}
    record = decode({"metadata": metadata, "spec": spec})
    assert record.is_held
    assert not record.is_release
    assert 1 <= record.longest_duration(unknown=15) <= INT32_MAX
    assert decode(encode(record, "billing")) == record


@steady
@given(junk | objects(["metadata", "spec"], junk | objects(["resourceVersion", "labels"], junk)))
def test_what_is_no_lease_is_a_backend_error(reply):
    with pytest.raises(BackendError, match="not a Lease"):
        decode(reply)


@steady
@given(walls)
def test_a_formatted_time_is_a_microtime_of_that_moment(wall):
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", format_time(wall))
    assert datetime.fromisoformat(format_time(wall)).timestamp() == pytest.approx(
        wall, abs=2e-6, rel=0
    )


def assert_sound(timing):
    assert type(timing.lease_duration) is int
    assert timing.lease_duration >= timing.renew_deadline + 1
    assert timing.renew_deadline > 1.2 * timing.retry_period > 0
    assert timing.hedge_delay > 0
    assert timing.retry_period + 2 * timing.hedge_delay < timing.renew_deadline


@settings(steady, max_examples=500)
@given(durations, durations, durations)
@example(15, 14, 11.6)
def test_timings_are_sound_or_refused_by_name(duration, deadline, retry):
    try:
        timing = Timing.checked(duration, deadline, retry)
    except ConfigurationError as error:
        timing, message = None, str(error)
    if timing:
        assert_sound(timing)
    else:
        assert re.match("lease_duration|renew_deadline|retry_period", message)


@steady
@given(st.integers(2, INT32_MAX))
def test_any_duration_alone_scales_to_sound_timings(duration):
    timing = Timing.checked(duration)
    assert_sound(timing)
    assert Timing.checked(*attrs.astuple(timing)[:4]) == timing


@steady
@given(st.integers(1, 10**9), st.floats(0.001, 10), st.floats(10, 1000))
def test_back_off_grows_and_stays_within_its_bounds(failures, first, longest):
    assert first <= backoff(failures, first, longest) <= backoff(failures + 1, first, longest)
    assert backoff(failures + 1, first, longest) <= longest


@settings(steady, max_examples=300)
@given(st.text("az09-._A\n٣", max_size=6) | st.text("a-.", min_size=250, max_size=256) | text)
def test_a_name_passes_if_kubernetes_takes_it_and_else_the_suggestion_does(name):
    alphabet = set("abcdefghijklmnopqrstuvwxyz0123456789-")
    parts = name.split(".")
    if len(name) <= 253 and all(p and set(p) <= alphabet and p == p.strip("-") for p in parts):
        assert names.check_name(name) == name
        return
    with pytest.raises(ConfigurationError) as refusal:
        names.check_name(name)
    suggestion = str(refusal.value).rpartition("such as ")[2].strip("'")
    assert names.check_name(suggestion) == suggestion


@steady
@given(st.text())
def test_any_holder_can_be_shown_on_one_line(holder):
    shown = names.printable(holder, longest=20)
    assert shown.isprintable()
    assert len(shown) <= 203
    assert shown == holder or len(holder) > 20 or not holder.isprintable()
