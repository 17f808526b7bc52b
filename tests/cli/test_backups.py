"""`aioleader state --backup` and `--restore`, and the commands for a change of count."""

import asyncio
import json
import re
import resource
import shlex
from contextlib import asynccontextmanager

import attrs
import click
import pytest
import yaml

from aioleader import ConfigurationError, Election
from aioleader._cli.state.actions import save_file
from aioleader._core.saved import Saved, Section
from aioleader._core.shards.checkpoints import lists, manager
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from tests.cli.test_state import INVOICE, in_local_store, section, store, stored  # noqa: F401
from tests.support.manual import examples
from tests.support.replicas import AMPLE
from tests.support.waiting import eventually

VALUE = {"offset": 4182, "name": "é\r\n"}


@asynccontextmanager
async def sharded(count, name="mail", **options):
    """Gives the terms of all shards. A refused load is tried again after one retry period."""
    shards = Shards(name, count, **AMPLE | {"retry_period": 0.1} | options)
    async with shards.running():
        await eventually(lambda: len(shards.owned) == count)
        yield shards.owned


async def loads(terms):
    async def load(term):
        try:
            return await term.load("cursor")
        except ConfigurationError:
            return "refused"

    return await asyncio.gather(*(load(terms[shard]) for shard in sorted(terms)))


@asynccontextmanager
async def billing(backend):
    """An election with a schedule, and shards of the same name."""
    election, runs = Election("billing", backend=backend, **AMPLE), []

    @election.schedule(every=0.2, missed="all")
    async def invoice(run):
        runs.append(run)

    async with election.running(), sharded(3, "billing", backend=backend) as terms:
        await eventually(lambda: runs)
        yield runs, terms


async def test_the_manuals_commands_move_everything_to_another_cluster_and_backend(
    run, cluster, namespace, tmp_path, monkeypatch
):
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace)
    fields = yaml.safe_load((tmp_path / "config").read_text())
    old = fields["contexts"][0]["context"]
    contexts = {"old": old, "new": old | {"namespace": cluster.namespace()}}
    fields["contexts"] += [{"name": name, "context": each} for name, each in contexts.items()]
    (tmp_path / "config").write_text(yaml.safe_dump(fields))
    monkeypatch.setenv("KUBECONFIG", str(config))
    monkeypatch.chdir(tmp_path)

    async with billing(KubernetesBackend(context="old")) as (runs, terms):
        await runs[0].term.save("cursor", VALUE)
        await asyncio.gather(terms[0].save("cursor", 10), terms[2].save("cursor", 12))
    (commands,) = (each.code for each in examples("docs/cli.md", "sh") if "--backup" in each.code)
    for line in commands.splitlines():
        result = await run(*shlex.split(line, comments=True)[1:])
        assert result.status == 0, result.stderr
    for backend in (KubernetesBackend(context="new"), "local"):
        async with billing(backend) as (later, terms):
            assert await later[0].term.load("cursor") == VALUE
            assert await loads(terms) == [10, None, 12]
            # The last run may have been cut short by the stop. No slot is left out.
            assert round((later[0].due - runs[-1].due).total_seconds(), 3) in (0, 0.2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_backup_restores_the_same_however_an_editor_or_a_shell_saved_it(
    cli,
    store,  # noqa: F811
    tmp_path,
    encoding,
):
    before = store(section({"cursor": VALUE}), section({"invoice": INVOICE}))
    text = json.dumps(json.loads(cli("state", "job", "--backup=-").stdout), ensure_ascii=False)
    (tmp_path / "saved").write_text(f"{text}\n", encoding, newline="\r\n")
    cli("state", "job", "--clear=all", "--set=later=1")
    assert (
        cli("state", "job", "--restore", tmp_path / "saved").stdout == "Restored 1 Lease of job.\n"
    )
    after = stored().saved
    assert all(after[each].values == saved.values for each, saved in before.saved.items())


def backup(*leases, v=1):
    return json.dumps({"v": v, "leases": [{"name": "job", "checkpoints": {"a": 1}}, *leases]})


BAD_FILES = {
    "empty": ("", "is not JSON"),
    "cut short": (backup()[:-3], "is not JSON in line 1"),
    "the output of -o json": ('{"name": "job", "checkpoints": {}}', "is not a backup"),
    "a list": ("[]", "is not a backup"),
    "deep": ("[" * 100_000, "is not a backup"),
    "newer": (backup(v=2), "newer aioleader"),
    "another election": (backup({"name": "other"}), "a backup of 'other'"),
    "other shards": (backup({"name": "mail.checkpoint-0-of-2"}), "a backup of 'mail'"),
    "a seat": (backup({"name": "job.seat-0"}), "a backup of 'job.seat-0'"),
    "no values": (backup({"name": "job.checkpoint-0-of-2", "checkpoints": 5}), "is not a backup"),
    "too large": (
        backup({"name": "job.checkpoint-0-of-2", "checkpoints": {"a": "x" * 40_000}}),
        "too large",
    ),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_backup_file_restores_nothing(cli, store, tmp_path, case):  # noqa: F811
    before, (text, says) = store(section({"cursor": 1})), BAD_FILES[case]
    (tmp_path / "bad").write_text(text)
    result = cli("state", "job", "--restore", tmp_path / "bad")
    assert (result.status, stored()) == (1, before)
    assert says in result.stderr


def test_a_backup_that_fails_leaves_the_last_one_as_it_was(cli, store, tmp_path):  # noqa: F811
    (last := tmp_path / "last").write_text("the last backup")
    assert "no Lease 'job'" in cli("state", "job", "--backup", last).stderr
    store("garbled")
    assert "cannot back up job" in cli("state", "job", "--backup", last).stderr
    assert "command of their own" in cli("state", "job", "--backup", last, "--clear=all").stderr
    assert last.read_text() == "the last backup"
    cli("state", "job", "--clear=all")
    assert "No such file" in cli("state", "job", "--backup", tmp_path / "no" / "folder").stderr


def test_a_backup_replaces_the_last_one_only_once_it_is_written_whole(tmp_path):
    (folder := tmp_path / "backups").mkdir()
    (last := folder / "last").write_text("the last backup")
    last.chmod(0o600)
    (link := tmp_path / "link").symlink_to(last)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))  # As if the disk were full.
    try:
        with pytest.raises(click.FileError, match="too large"):
            save_file(str(link), "x" * 2**21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert last.read_text()[:100] == "the last backup"
    save_file(str(link), "the next backup")
    assert (last.read_text(), last.stat().st_mode & 0o777) == ("the next backup", 0o600)
    assert list(folder.iterdir()) == [last]


async def test_nothing_is_restored_under_running_jobs(local, run, tmp_path):
    async with billing("local") as (_, terms):
        await terms[0].save("cursor", 1)
        assert (await run("state", "billing", "--backup", tmp_path / "both")).status == 0
        await terms[0].save("cursor", 2)
        leases = json.loads((tmp_path / "both").read_text())["leases"]
        for lease in leases:
            (tmp_path / "one").write_text(json.dumps({"v": 1, "leases": [lease]}))
            result = await run("state", "billing", "--restore", tmp_path / "one")
            assert "stop all replicas first" in result.stderr
        assert len(leases) == 2


@pytest.mark.parametrize("backend", ["local", "postgres", "kubernetes"])
async def test_each_remedy_for_a_change_of_count_works(
    run, request, monkeypatch, tmp_path, backend
):
    monkeypatch.setenv("AIOLEADER_BACKEND", backend)
    if backend == "kubernetes":
        account = request.getfixturevalue("account")
        monkeypatch.setenv("KUBECONFIG", str(account("mail", "--shards")()))
    async with sharded(2) as terms:
        await asyncio.gather(*(term.save("cursor", 2) for term in terms.values()))
        early = await run("state", "mail.checkpoint-0-of-3", "--set=cursor=3")
        assert "roll out count=3 first" in early.stderr
    async with sharded(3) as terms:
        assert await loads(terms) == ["refused"] * 3
        assert (await run("state", "mail.checkpoint-0-of-3", "--set=cursor=3")).status == 0
        assert await loads(terms) == [3, "refused", "refused"]

    # A restore in the middle of the move keeps which count saved last.
    await run("state", "mail", "--backup", tmp_path / "backup")
    restored = await run("state", "mail", "--restore", tmp_path / "backup")
    assert restored.stdout == "Restored 3 Leases of mail.\n"
    async with sharded(2) as terms:
        assert await loads(terms) == ["refused"] * 2
        await run("state", "mail.checkpoint-1-of-2", "--set=cursor=2")  # The value that it has.
        assert await loads(terms) == ["refused", 2]
    async with sharded(3) as terms:
        cleared = await run("state", "mail", "--clear=other-counts")
        assert "2 shards of other counts from mail, and kept count=3" in cleared.stdout
        assert await loads(terms) == [3, None, None]
    async with sharded(2) as terms:
        assert await loads(terms) == ["refused"] * 2


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("garbled", "mail --clear=other-counts"),
        (section({"cursor": 2}), "mail.checkpoint-0-of-1 --clear=checkpoints"),
        (section({"cursor": 2, "a": 1}, seq=None), "mail.checkpoint-0-of-1 --remove=a"),
    ],
)
async def test_a_rollback_is_still_refused_after_the_old_counts_checkpoints_were_tidied(
    local, run, text, command
):
    async def edit_old_lease(leases):
        record = await leases.read(name := "mail.checkpoint-0-of-1", timeout=30)
        saved = record.saved | {Section.STATE: Saved(text)}
        await leases.write(name, attrs.evolve(record, saved=saved), timeout=30)

    async with sharded(1) as terms:
        await terms[0].save("cursor", 2)
    async with sharded(2) as terms:
        await run("state", "mail", "--shard=0", "--set=cursor=2")
        await terms[0].save("cursor", 3)
        await in_local_store(edit_old_lease)
        assert (await run("state", *command.split())).status == 0
    async with sharded(1) as terms:
        assert await loads(terms) == ["refused"]


async def test_the_remedy_for_too_many_keys_frees_the_place_of_a_removed_key(
    local, run, monkeypatch
):
    async def try_to_save(key):
        try:
            await shards.term_for(key).save("cursor", 1)
        except ConfigurationError as error:
            return str(error)
        return None

    monkeypatch.setattr(manager, "MOST_KEYS_WITH_DATA", 1)
    monkeypatch.setattr(lists, "LIST_PERIOD", 0.05)
    keys = ["gone"]
    async with Shards("mail", 1, keys=lambda: keys, **AMPLE).running() as shards:
        await eventually(lambda: shards.owned)
        assert await try_to_save("gone") is None
        keys = ["new"]
        refusal = await try_to_save("new")
        assert "those that keys= no longer lists count too" in refusal
        find, clear = re.findall("'aioleader (state .*?)'", refusal)
        assert "gone" in (await run(*find.split())).stdout
        assert (await run(*clear.replace("KEY", "gone").split())).status == 0
        async with asyncio.timeout(30):
            while await try_to_save("new"):
                await asyncio.sleep(0.05)


async def test_other_counts_are_cleared_only_when_the_active_count_is_known(local_or_postgres, run):
    assert "found no shards mail" in (await run("state", "mail", "--clear=other-counts")).stderr
    async with sharded(2), Shards("mail", 3, **AMPLE).running() as newcomer:
        await eventually(lambda: newcomer.report().waiting_reason)
        assert (
            "let the rollout finish" in (await run("state", "mail", "--clear=other-counts")).stderr
        )
        for name in ("mail", "mail.checkpoint-2-of-2", "mail.seat-7"):
            assert (await run("state", name, "--set=cursor=1")).status == 1
