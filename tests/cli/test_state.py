import asyncio
import json
import shlex
import sys
from datetime import datetime

import attrs
import pytest

from aioleader import BackendError, leader
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from aioleader._core.store import Conflict
from aioleader.backends import LocalBackend
from aioleader.backends._base import provider_of
from aioleader.backends._local.store import LocalStore
from tests.cli.leases import failing_first
from tests.support.paths import IMPORT_ROOT

CODES = "\x1b[2J\x07\x9b\u202e\n\ud800"


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


INVOICE = {
    "cron": "30 2 * * *",
    "tz": "Europe/Berlin",
    "through": ms("2027-01-02T02:30+01:00"),
    "due": ms("2027-01-02T02:30+01:00"),
    "attempt": 2,
    "succeeded": ms("2027-01-01T02:31:12+01:00"),
}
SWEEP = {"every": 300, "through": ms("2027-01-01T00:01Z")}


def section(values, seq=7, v=1):
    return json.dumps({"v": v, "seq": seq, "values": values})


async def in_local_store(action):
    async with provider_of(LocalBackend()).open(None) as store:
        return await action(store)


def stored():
    return asyncio.run(in_local_store(lambda store: store.read("job", timeout=30)))


@pytest.fixture
def store(local):
    """`store(state, schedules)` makes the local Lease "job" with these annotations."""

    def create(state=None, schedules=None):
        record = Record(saved={Section.STATE: Saved(state), Section.SCHEDULES: Saved(schedules)})
        return asyncio.run(in_local_store(lambda store: store.write("job", record, timeout=30)))

    return create


@pytest.fixture
def filled(store):
    return store(
        section({"cursor": {"offset": 4182}, "zero": 0}),
        section({"invoice": INVOICE, "sweep": SWEEP}),
    )


def as_json(result):
    assert result.status == 0
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_state_shows_checkpoints_and_schedules(cli, filled):
    result = cli("state", "job")
    assert (result.status, result.stderr) == (0, "")
    assert [" ".join(line.split()) for line in result.stdout.splitlines()] == [
        "KEY VALUE",
        'cursor {"offset": 4182}',
        "zero 0",
        "",
        "SCHEDULE RULE LAST RUN ATTEMPT LAST SUCCESS NEXT RUN",
        "invoice 30 2 * * * (Europe/Berlin) 2027-01-02T02:30:00+01:00 2 "
        "2027-01-01T02:31:12+01:00 2027-01-03T02:30:00+01:00",
        "sweep every 300s - - - 2027-01-01T00:05:00+00:00",
    ]
    shown = as_json(cli("state", "job", "-o", "json"))
    assert shown["schedules"].pop("sweep")["every"] == 300
    assert shown == {
        "name": "job",
        "checkpoints": {"cursor": {"offset": 4182}, "zero": 0},
        "schedules": {
            "invoice": {
                "cron": "30 2 * * *",
                "tz": "Europe/Berlin",
                "every": None,
                "lastRun": "2027-01-02T02:30:00+01:00",
                "lastSuccess": "2027-01-01T02:31:12+01:00",
                "nextRun": "2027-01-03T02:30:00+01:00",
                "nextRetry": None,
                "openAttempt": 2,
                "renamedFrom": None,
                "paused": False,
                "failures": 0,
                "triggered": [],
            }
            | dict.fromkeys(("pausedSince", "runningSince", "lastOutcome", "lastDuration"))
            | dict.fromkeys(("lastFailure", "running", "lastTry", "lastFailedTry"))
        },
        "unreadable": {},
        "requests": [],
    }
    assert stored() == filled


def test_state_reports_that_nothing_is_saved_and_a_clear_leaves_empty_annotations(cli, store):
    assert "no Lease 'job'" in cli("state", "job", "--clear=all").stderr
    before = store()
    assert cli("state", "job").stderr == "job has no checkpoints and no schedules.\n"
    assert stored() == before
    assert as_json(cli("state", "job", "--clear=all", "-ojson"))["checkpoints"] == {}
    # A replica may still have a copy, which it would put where an annotation is missing.
    assert [each.sequence for each in stored().saved.values()] == [before.version] * 2


@pytest.mark.parametrize(
    "typed", ['cursor={"a": "é=1"}', ' cursor = {"a":"é=1"}\r\n', 'cursor=\ufeff{"a": "é=1"}\r']
)
def test_set_changes_one_checkpoint_however_it_was_typed_or_saved(cli, filled, typed):
    assert cli("state", "job", "--set", typed).stdout == "Set 'cursor' in job.\n"
    after = stored().saved
    assert after[Section.STATE].values == {"cursor": {"a": "é=1"}, "zero": 0}
    assert after[Section.SCHEDULES] == filled.saved[Section.SCHEDULES]


def test_set_creates_the_lease_and_the_first_leader_loads_the_value_at_once(cli, local_or_postgres):
    async def load():
        async with leader("job", acquire_timeout=10, lease_duration=600) as term:
            return await term.load("cursor")

    assert "creates it" in cli("state", "job", "--set=cursor=7").stderr
    assert asyncio.run(load()) == 7


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("secret", "KEY=JSON"),
        ("cursor=secret", "needs double quotes"),
        ("cursor=", "is not JSON"),
        ("cursor=" + "[" * 100_000, "is not JSON"),
        ("cursor=null", "use --remove"),
        ("cursor=NaN", "NaN"),
        ("=1", "1 to 253 characters"),
        ('cursor="' + "secret" * 2725 + '"', "16 KiB"),
    ],
    ids=lambda text: text[:14],
)
def test_a_bad_setting_changes_nothing_and_shows_no_value(cli, filled, typed, says):
    result = cli("state", "job", "--set=good=1", "--remove=zero", "--set", typed)
    assert (bool(result.status), stored()) == (True, filled)
    assert says in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "left", "numbers"),
    [
        ("--remove zero", "cursor invoice sweep", [8, 7]),
        ("--remove zero --remove cursor --remove-schedule sweep", "invoice", [8, 8]),
        ("--clear checkpoints", "invoice sweep", [8, 7]),
        ("--clear schedules", "cursor zero", [7, 8]),
        ("--clear all", "", [8, 8]),
    ],
)
def test_a_removal_removes_only_the_named_keys_and_raises_the_sequence_number(
    cli, filled, flags, left, numbers
):
    shown = as_json(cli("state", "job", "-ojson", *flags.split()))
    saved = stored().saved.values()
    assert [*shown["checkpoints"], *shown["schedules"]] == left.split()
    assert [key for each in saved for key in each.values] == left.split()
    assert [each.sequence for each in saved] == numbers


@pytest.mark.parametrize("others", [[], ["--remove=zero"]])
def test_a_mistyped_key_removes_nothing(cli, filled, others):
    result = cli("state", "job", "--remove=invoice", *others)
    assert (result.status, stored()) == (1, filled)
    assert "job has no checkpoint 'invoice', so nothing was removed" in result.stderr


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (f"secret{CODES[:-1]}", None),
        (section({"a": "secret"}, v=2), 8),
        ("[" * 100_000, None),
        ("", None),
        (section({"a": json.loads("[" * 600 + "]" * 600)}), None),
    ],
    ids=["garbled", "newer", "deep", "empty", "too deep to copy"],
)
def test_the_remedy_for_unreadable_state_works_and_spares_the_records(cli, store, text, number):
    async def load():
        async with leader("job") as term:
            return await term.load("a", "default")

    before = store(text, section({"sweep": SWEEP}))
    shown, refused = cli("state", "job"), cli("state", "job", "--remove=a")
    assert (shown.status, refused.status, stored()) == (0, 1, before)
    assert shown.stdout.replace("\n", "").isprintable()
    assert "secret" not in shown.stderr + refused.stderr
    fields = as_json(cli("state", "job", "-ojson"))
    assert (fields["checkpoints"], fields["unreadable"]) == (None, {"aioleader/state": text})
    with pytest.raises(BackendError) as error:
        asyncio.run(load())
    remedy = str(error.value).split("'aioleader ")[1].rstrip("'").replace("NAME", "job")
    assert cli(*remedy.split()).stdout == "Removed all checkpoints from job.\n"
    assert asyncio.run(load()) == "default"
    after = stored().saved
    assert after[Section.STATE].sequence >= (number or before.version)
    assert after[Section.SCHEDULES] == before.saved[Section.SCHEDULES]


def test_state_shows_a_schedules_pause_between_tries_and_its_former_name(cli, store):
    at = ms("2027-01-03T02:45+01:00")  # The slot is being made up, so the next is due already.
    retry = {"due": INVOICE["due"], "attempt": 2, "at": at, "pauses": 1, "cutoff": at + 1}
    record = INVOICE | {"retry": retry, "renamed": {"source": "bill", "through": 1}}
    store(schedules=section({"invoice": record}))
    assert " ".join(cli("state", "job").stdout.splitlines()[1].split()) == (
        "invoice (was bill) 30 2 * * * (Europe/Berlin) 2027-01-02T02:30:00+01:00 "
        "2 (failed, retry at 2027-01-03T02:45:00+01:00) 2027-01-01T02:31:12+01:00 "
        "2027-01-03T02:45:00+01:00"
    )


def test_the_remedy_for_a_garbled_record_works(cli, store):
    store(schedules=section({"it's late": "secret", "sweep": SWEEP}))
    warning = cli("state", "job").stderr
    assert "secret" not in warning
    assert cli(*shlex.split(warning.split("run aioleader ")[1])).status == 0
    assert list(stored().saved[Section.SCHEDULES].values) == ["sweep"]


def test_no_name_value_or_record_injects_codes_or_crashes_the_command(cli, store):
    rules = [
        *({"every": each} for each in (0, -1, 1e9, 1e300, 10**400, float("nan"), "secret", [])),
        *({"cron": each} for each in ("secret", CODES, "0 0 30 2 *", "0\x1c0 * * *", 5, {})),
        *({"cron": "* * * * *", "tz": each} for each in ("secret", CODES, "", "a/" * 2000, 5)),
        {},
    ]
    records = [rule | {"through": 2 * 10**14 - 1, "due": 2 * 10**14 - 1} for rule in rules]
    records += [None, [], {"through": -1}, {"through": 10**30}, {"through": CODES}]
    values = [CODES, {CODES: [CODES]}, None, ["secret", float("nan")], "secret" * 5000]
    values.append(json.loads("[" * 90 + "]" * 90))
    store(*(section({f"{CODES}{n}": v for n, v in enumerate(each)}) for each in (values, records)))
    table, fields = cli("state", "job"), cli("state", "job", "-ojson")
    assert len(table.stdout.splitlines()) == len(values) + len(records) + 3
    assert list(as_json(fields)["checkpoints"].values()) == [*values[:2], None, None, None, None]
    removed = cli("state", "job", "--remove", f"{CODES}0", "--remove-schedule", f"{CODES}0")
    for result in (table, fields, removed):
        assert result.status == 0
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
        assert "secret" not in result.stderr


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_removal_whose_reply_is_lost_is_not_made_twice(cli, filled, monkeypatch, saved_again):
    real_write = LocalStore.write

    async def write(store, name, record, **options):
        written = await real_write(store, name, record, **options)
        if saved_again and isinstance(written, Record):
            saved = {Section.STATE: written.saved[Section.STATE].changed([("zero", 1)])}
            await real_write(
                store, name, attrs.evolve(written, saved=written.saved | saved), **options
            )
        return written

    lost = failing_first(write, BackendError("no answer"), 1, after_effect=True)
    monkeypatch.setattr(LocalStore, "write", lost)
    result = cli("state", "job", "--remove=zero")
    assert result.status == saved_again
    assert ("may or may not have arrived" in result.stderr) == saved_again
    assert stored().saved[Section.STATE].values.get("zero") == (1 if saved_again else None)


def test_a_change_is_retried_until_the_lease_stops_changing(cli, filled, monkeypatch):
    real_write, conflicts = LocalStore.write, [Conflict.CONFLICT] * 50

    async def write(*args, **options):
        return conflicts.pop() if conflicts else await real_write(*args, **options)

    monkeypatch.setattr(LocalStore, "write", write)
    monkeypatch.setattr("aioleader._cli.edit.PAUSE", 0)
    assert cli("state", "job", "--remove=zero").status == 0
    assert list(stored().saved[Section.STATE].values) == ["cursor"]


def test_a_change_gives_up_on_a_lease_that_never_stops_changing(cli, filled, monkeypatch):
    async def conflict(*args, **options):
        return Conflict.CONFLICT

    monkeypatch.setattr(LocalStore, "write", conflict)
    monkeypatch.setattr("aioleader._cli.edit.LEAST_TIME", 0.1)
    result = cli("state", "job", "--remove=zero")
    assert result.status == 1
    assert "changes faster than this link can write" in result.stderr


@pytest.mark.parametrize("backend", ["local", "postgres", "kubernetes"])
def test_a_removal_and_a_resignation_get_past_a_holder_that_saves_without_pause(
    cli, spawn, request, backend
):
    env, flags = {"AIOLEADER_BACKEND": backend}, ["--backend", backend]
    if backend == "kubernetes":
        env["KUBECONFIG"] = request.getfixturevalue("account")("job")()
        flags += ["--kubeconfig", env["KUBECONFIG"]]

    def saver(identity):
        return spawn([sys.executable, "-m", "tests.cli.saver", identity], cwd=IMPORT_ROOT, env=env)

    a = saver("a")
    a.wait_for("^saving", 60)
    b = saver("b")
    assert as_json(cli("state", "job", "-ojson", *flags))["checkpoints"]["once"] == "secret"
    result = cli("state", "job", "--remove=once", *flags)
    assert result.stdout == "Removed the checkpoint 'once' from job.\n"
    a.wait_for("^gone")
    assert list(as_json(cli("state", "job", "-ojson", *flags))["checkpoints"]) == ["count"]
    b.wait_for("^leader a", 60)
    assert as_json(cli("resign", "job", "-ojson", *flags))["holder"] == "b"
    assert len(a.find("^saving")) == 1
