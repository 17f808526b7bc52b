"""The commands on shards: on Leases that are written as members would, and beside real members."""

import asyncio
import contextlib
import json
import re
import shlex
from functools import partial

import pytest

from aioleader import BackendError, Election
from aioleader._cli.options import Where
from aioleader._cli.status.command import _watch
from aioleader._core.record import Record
from aioleader._core.shards.table import NOBODY, Entry, Table, table_text
from aioleader._core.store import NameFilter
from aioleader._core.wire import SEAT_ANNOTATION, TABLE_ANNOTATION
from aioleader.backends import KubernetesBackend
from aioleader.backends._base import provider_of
from aioleader.shards import Shards
from aioleader.testing import FakeCluster
from tests.cli.conftest import apply_roles
from tests.cli.leases import claim, spec
from tests.cli.test_status import rows
from tests.support.cluster import account_user, lease_rule
from tests.support.waiting import eventually


@pytest.fixture
def write(cluster, namespace):
    class Write:
        def seat(self, number, holder, mask, count=8, **times):
            lease = spec(holder, **times)
            note = {"v": 1, "term": holder, "renewTime": lease["renewTime"], "writtenOn": 1}
            note = json.dumps(note | {"count": count, "shards": f"{mask:x}"})
            annotations = claim(holder, term=holder) | {SEAT_ANNOTATION: note}
            cluster.create_lease(namespace, f"mail.seat-{number}", lease, annotations=annotations)

        def table(self, text):
            cluster.create_lease(namespace, "mail.shards", annotations={TABLE_ANNOTATION: text})

    return Write()


def entry(term, count=8, **flags):
    return Entry(term=term, uid="u", token=1, duration=600, count=count, **flags)


def members_in(output):
    """Each row, without its ages."""
    return [[*row[:3], *row[5:]] for row in rows(output)[2:]]


@pytest.fixture
def status(cli, kubeconfig):
    return partial(cli, "status", "--kubeconfig", kubeconfig)


@pytest.fixture
def troubled(write):
    entries = [entry("a"), entry("b", leaving=True), entry("c", stuck=True), entry("d")]
    members = dict(enumerate([*entries, entry("e", count=16)]))
    write.table(table_text(Table(members, bytes([0, 0, 0, 0, 2, 3, 3, NOBODY]))))
    write.seat(0, "a", 0b1111)  # It claims 2 and 3, which others have yet to give up.
    write.seat(1, "b", 0b0100)
    write.seat(2, "c", 0b11000)
    write.seat(3, "d", 0b1100000, renewed=7200)
    write.seat(4, "e", 0, count=16)
    write.seat(10, "f", 0)


def test_status_shows_each_members_state_and_shards_and_those_with_no_owner(troubled, status):
    result = status("mail")
    assert result.stdout.startswith("mail: 8 shards, 6 members, 3 without an owner\n")
    assert members_in(result.stdout) == [
        ["mail.seat-0", "active", "a", "2", "0-1"],
        ["mail.seat-1", "leaving", "b", "1", "2"],
        ["mail.seat-2", "stuck", "c", "2", "3-4"],
        ["mail.seat-3", "stale", "d", "0", "-"],
        ["mail.seat-4", "standby", "e", "0", "(its count is 16)"],
        ["mail.seat-10", "joining", "f", "0", "-"],
        ["-", "unowned", "<none>", "3", "5-7"],
    ]
    assert "--watch judges" in result.stderr
    shown = json.loads(status("mail", "-ojson").stdout)
    assert (shown["name"], shown["state"], shown["holder"]) == ("mail", None, None)
    shards = shown["shards"]
    assert (shards["tableState"], shards["activeCount"], shards["unowned"]) == ("ok", 8, [5, 6, 7])
    picked = [shards["members"][2][key] for key in ("seat", "state", "holder", "count", "owned")]
    assert picked == ["mail.seat-2", "stuck", "c", 8, [3, 4]]


def test_status_with_no_name_sums_shards_up_and_keeps_elections_with_names_like_theirs(
    troubled, status, cluster, namespace
):
    owner = {"aioleader/owner": '{"v":1,"token":5}'}
    cluster.create_lease(namespace, "mail.checkpoint-0-of-8", annotations=owner)
    elections = ["mail", "train.seat-1", "train.shards"]
    for name in elections:
        cluster.create_lease(namespace, name, spec("go"))
    shown = rows(status().stdout)
    assert [row[0] for row in shown[1:4]] == elections
    notes = "1 joining, 1 leaving, 1 stale, 1 standby, 1 stuck"
    assert shown[6:] == [["mail", "8", "6", "3", notes]]
    shown = json.loads(status("-ojson").stdout)
    assert [each["name"] for each in shown["items"]] == elections
    assert [each["name"] for each in shown["shards"]] == ["mail"]
    assert "Nobody ever holds" in status("mail.checkpoint-0-of-8").stderr
    assert rows(status("mail.seat-1").stdout)[1][:3] == ["mail.seat-1", "held", "b"]
    assert status("train").status == 1


def test_an_election_and_shards_of_one_name_are_both_shown_as_far_as_the_role_allows(
    troubled, status, cli, cluster, namespace, account
):
    cluster.create_lease(namespace, "mail", spec("go"))
    assert re.search(r"(?s)mail +held +go.*\n\nmail: 8 shards", status("mail").stdout)
    both = json.loads(status("mail", "-ojson").stdout)
    assert (both["holder"], both["shards"]["activeCount"]) == ("go", 8)
    limited = cli("status", "mail", "-ojson", "--kubeconfig", account("mail")())
    assert (limited.status, limited.stderr) == (0, "")
    assert json.loads(limited.stdout) == {key: both[key] for key in both.keys() - {"shards"}}


def test_status_says_which_right_it_lacks_to_show_shards(
    troubled, cli, cluster, namespace, tmp_path
):
    token = cluster.service_account(namespace, "app", [lease_rule("get")])
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    assert "may not list the Leases" in cli("status", "mail", "--kubeconfig", config).stderr
    cluster.create_lease(namespace, "mail", spec("go"))
    beside = cli("status", "mail", "--kubeconfig", config)
    assert (beside.status, rows(beside.stdout)[1][2]) == (0, "go")
    assert "may not list the Leases" in beside.stderr


@pytest.mark.parametrize(
    ("text", "state"), [("{", "garbled"), ('{"v":2}', "newer"), (None, "missing")]
)
def test_without_a_readable_table_status_goes_by_the_seats(write, status, text, state):
    if text:
        write.table(text)
    write.seat(0, "a\x1b[2J", 0b111)
    result = status("mail")
    assert [row[3:] for row in members_in(result.stdout)] == [["3", "0-2"], ["5", "3-7"]]
    assert (result.status, state in result.stderr) == (0, True)
    assert "\x1b" not in result.stdout
    assert json.loads(status("mail", "-ojson").stdout)["shards"]["tableState"] == state


def test_a_seat_with_no_readable_claim_leaves_open_which_shards_have_no_owner(
    write, status, cluster, namespace
):
    write.seat(0, "a", 0b1)
    write.seat(1, "b", 0b1, count=2**31 - 1)
    cluster.create_lease(namespace, "mail.seat-2", spec("go"))
    shards = json.loads(status("mail", "-ojson").stdout)["shards"]
    assert [each["state"] for each in shards["members"]] == ["active", "unknown", "unknown"]
    assert shards["unowned"] is None


@pytest.fixture
async def join():
    """`await join("a")` starts a member, and returns once the split is even."""
    members = []

    async def join(identity, **options):
        shards = Shards("mail", 6, identity=identity, settle=0, **options)
        await stack.enter_async_context(shards.running())
        members.append(shards)
        await eventually(lambda: all(len(each.owned) == 6 // len(members) for each in members))
        return shards

    async with contextlib.AsyncExitStack() as stack:
        yield join


@pytest.mark.looptime
@pytest.mark.parametrize("name", ["mail", None])
@pytest.mark.parametrize("as_json", [False, True], ids=["text", "json"])
async def test_watch_follows_shards_from_before_they_exist_and_prints_no_renewal(
    join, capsys, name, as_json
):
    with FakeCluster().as_default() as fake:
        watch = asyncio.create_task(_watch(Where(None, None, None, None), name, as_json=as_json))
        await asyncio.sleep(1)
        a, b = await join("a"), await join("b")
        await a.owned[0].save("cursor", 1)
        await asyncio.sleep(1)
        joined = capsys.readouterr()
        await asyncio.sleep(60)
        assert capsys.readouterr().out == ""
        fake.kill(b)
        await asyncio.sleep(30)
        fake.kill(a)
        await asyncio.sleep(30)
        watch.cancel()
    killed = capsys.readouterr().out
    assert "Waiting for" in joined.err
    assert "checkpoint" not in joined.out
    if as_json:
        lines = [json.loads(text.splitlines()[-1])["shards"] for text in (joined.out, killed)]
        assert [[(m["holder"], m["state"], m["owned"]) for m in e["members"]] for e in lines] == [
            [("a", "active", [0, 1, 2]), ("b", "active", [3, 4, 5])],
            [("a", "stale", [])],
        ]
    elif name:
        assert re.search(r"mail.seat-1 +active +b .* 3 +3-5\n", joined.out)
        story = r"seat-1 +gone.*seat-0 +active +a .* 6 +0-5.*seat-0 +stale.*unowned .* 0-5\n$"
        assert re.search(story, killed, re.DOTALL), killed
    else:
        assert "seat" not in joined.out + killed
        assert joined.out.endswith("6 shards, 2 members, none without an owner\n")
        assert killed.endswith("6 shards, 1 member, 6 without an owner, 1 stale\n")


async def test_status_shows_how_many_keys_fail_on_each_member_and_names_the_first_few(
    local_or_postgres, run
):
    broken = ["\x1b[2J", "a" * 1024, "b", "c", "d"]
    shards = Shards("mail", 4, keys=lambda: [*broken, "fine"], identity="a", lease_duration=5)

    @shards.job
    async def feed(key, term):
        if key in broken:
            raise KeyError

    async def shows(text):
        return text in (await run("status", "mail")).stdout

    async with shards.running():
        line = f"a has 5 failing: keys '\\x1b[2J', '{'a' * 60}...', 'b' and 2 more\n"
        await eventually(partial(shows, line))
        assert "5 failing" in (await run("status")).stdout
        (member,) = json.loads((await run("status", "mail", "-o", "json")).stdout)["shards"][
            "members"
        ]
        assert (member["failing"], member["firstFailing"][2]) == (5, "b")
        del broken[1:]
        await shards.refresh()
        await eventually(partial(shows, "a has 1 failing: key '\\x1b[2J'\n"))


async def test_resigning_a_seat_drains_that_member(local_or_postgres, join, run):
    a, b = await join("a"), await join("b")
    result = await run("resign", "mail.seat-0")
    assert result.status == 0
    assert result.stdout.startswith("Asked a to resign from mail.seat-0.\nIts 3 shards went to b, ")
    await eventually(lambda: len(b.owned) == 6)
    assert not a.owned
    last = await run("resign", "mail.seat-1")
    assert last.status == 1
    assert "b has resigned, but there is no other replica" in last.stderr


def test_a_member_that_does_not_answer_keeps_its_seat(troubled, cli, kubeconfig):
    result = cli("resign", "mail.seat-0", "--timeout=200ms", "--kubeconfig", kubeconfig)
    assert result.status == 1
    assert "a has not released its seat (its own Lease) within 0.2 s" in result.stderr
    assert cli("resign", "mail.seat-1", "--to=a", "--kubeconfig", kubeconfig).status == 2


async def test_state_works_on_a_shards_lease_and_points_to_it_for_other_names(
    local_or_postgres, join, run
):
    term, lease = (await join("a")).owned[2], "mail.checkpoint-2-of-6"
    assert "made on first use" in (await run("state", lease)).stderr
    await term.save("cursor", 7)
    assert json.loads((await run("state", lease, "-ojson")).stdout)["checkpoints"] == {"cursor": 7}
    assert (await run("state", lease, "--remove=cursor")).status == 0
    await term.save("other", 1)
    assert rows((await run("state", lease)).stdout)[1:] == [["other", "1"]]
    assert (await term.load("cursor"), term.valid) == (None, True)
    for name in ("mail", "mail.shards", "mail.seat-0"):
        assert rows((await run("state", name)).stdout)[1:] == [[lease, "other", "-"]]
        result = await run("state", name, "--remove=other")
        assert (result.status, "state mail' with --key KEY" in result.stderr) == (1, True)
    for name in ("mail", "mail.shards", lease):
        result = await run("resign", name)
        assert (result.status, "resign its seat" in result.stderr) == (1, True)
    assert term.valid
    for flags in (["--shards"], []):
        doctor = await run("doctor", "mail", *flags)
        assert (doctor.status, "6 shards, 1 member, none without" in doctor.stdout) == (0, True)


async def test_the_printed_role_is_enough_for_shards_with_checkpoints_and_for_the_commands(
    account, join, run, cluster, namespace
):
    config = account("mail", "--shards", "--events")()
    doctor = await run("doctor", "mail", "--shards", "--kubeconfig", config)
    assert (doctor.status, "not there yet" in doctor.stdout) == (0, True)
    assert cluster.lease(namespace, "mail.seat-0") is None
    a = await join("a", backend=KubernetesBackend(kubeconfig=config))
    await a.owned[5].save("cursor", 7)
    b = await join("b", backend=KubernetesBackend(kubeconfig=config))
    assert await b.owned[5].load("cursor") == 7
    for command in (
        "status",
        "status mail",
        "state mail.checkpoint-5-of-6",
        "doctor mail --shards",
    ):
        assert (await run(*command.split(), "--kubeconfig", config)).status == 0
    drained = await run("resign", "mail.seat-1", "-ojson", "--kubeconfig", config)
    assert json.loads(drained.stdout)["owners"] == ["a"]
    user = account_user(namespace, "app")
    await eventually(lambda: cluster.requests(user, verb="watch", status=200))
    await eventually(lambda: cluster.requests(user, status=201, resource="events"))
    assert cluster.requests(user, status=403, resource="leases") == []
    assert cluster.requests(user, status=403, resource="events") == []


def test_doctor_checks_the_rights_of_shards_if_the_name_is_theirs_alone(
    cli, write, cluster, namespace, tmp_path
):
    token = cluster.service_account(
        namespace, "app", [lease_rule("get", "watch", "create", "update")]
    )
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    write.table("any table")
    doctor = cli("doctor", "mail", "--kubeconfig", config)
    assert (doctor.status, "may not list leases" in doctor.stdout) == (1, True)
    cluster.create_lease(namespace, "mail", spec("leader"))
    doctor = cli("doctor", "mail", "--kubeconfig", config)
    assert (doctor.status, "held by leader" in doctor.stdout) == (0, True)


async def test_each_403_that_shards_can_get_names_the_role_that_fixes_it(
    cli, run, cluster, namespace, tmp_path
):
    token = cluster.service_account(namespace, "app")
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    backend = KubernetesBackend(kubeconfig=config)
    provider, errors = provider_of(backend), []
    async with provider.open(None) as store:
        for name in ("mail.seat-0", "mail.shards", "mail.checkpoint-1-of-6"):
            for request in (partial(store.read, name), partial(store.write, name, Record())):
                with pytest.raises(BackendError) as refusal:
                    await request(timeout=30)
                errors.append(refusal.value)
        with pytest.raises(BackendError) as refusal:
            await store.list(NameFilter(prefix="mail."), timeout=30)
    advice = {re.search("`(.*)`", str(each))[1] for each in [*errors, refusal.value]}
    command = f"aioleader rbac --namespace {namespace} --service-account app --shards"
    assert advice == {command}
    async with Election("mail", backend=backend).running() as election:
        assert "--shards" not in str(await eventually(lambda: election.report().error))
    doctor = await run("doctor", "mail", "--shards", "--kubeconfig", config)
    assert (doctor.status, f"{command} | kubectl apply" in doctor.stdout) == (1, True)
    async with Shards("mail", 6, backend=backend).running() as shards:
        assert command in str(await eventually(lambda: shards.report().error))
        apply_roles(cluster, cli(*shlex.split(command)[1:]).stdout, account_user(namespace, "app"))
        await eventually(lambda: len(shards.owned) == 6)


@pytest.mark.parametrize("command", [["doctor"], ["rbac", "-na", "--service-account=b"]])
def test_a_name_too_long_for_shards_is_refused(cli, command):
    result = cli(*command, "x" * 240, "--shards")
    assert (result.status, "leaves no room" in result.stderr) == (1, True)
