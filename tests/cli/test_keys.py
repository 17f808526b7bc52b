"""`aioleader state` and `aioleader status` for one key or one shard, on a real API server."""

import asyncio
import json
from functools import partial

import pytest

from aioleader._core.shards.keys import Key, shard_of
from aioleader._core.shards.names import LeaseNames
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from tests.cli.test_shards import troubled, write  # noqa: F401
from tests.cli.test_status import rows
from tests.support.cluster import account_user
from tests.support.waiting import eventually

ODD_KEY = " a/b\n\x1b[31m\N{SNOWMAN}"


@pytest.fixture
def run(cli, kubeconfig, troubled):  # noqa: F811
    return lambda command, *arguments: cli(command, "mail", *arguments, "--kubeconfig", kubeconfig)


@pytest.fixture
def state(run):
    return partial(run, "state")


def key_in(shard):
    return next(key for n in range(99) if shard_of(key := f"tenant-{n}", 8) == shard)


def test_status_names_the_owner_of_a_key_or_says_that_it_has_none(run):
    moving, unowned = key_in(2), key_in(7)
    assert run("status", "--key", moving).stdout == (
        f"The key {moving!r} is in shard 2 of 8, which b owns (mail.seat-1, leaving).\n"
    )
    assert json.loads(run("status", "--key", unowned, "-ojson").stdout) == {
        **{"name": "mail", "key": unowned, "shard": 7, "activeCount": 8},
        **{"seat": None, "state": None, "holder": None, "address": None},
    }
    assert run("status", "--key", "k" * 1025).status == run("status", "-w", "--key=k").status == 2


def test_state_sets_shows_lists_and_clears_the_checkpoints_of_a_key(state):
    assert json.loads(state("--key", ODD_KEY, "-ojson").stdout)["checkpoints"] == {}
    assert state("--key", ODD_KEY, "--remove=cursor").status == 1
    nothing = {"keys": [], "shards": [], "pausedSince": {}, "requests": []}
    assert json.loads(state("-ojson").stdout) == {"name": "mail"} | nothing

    for key in (ODD_KEY, "acme"):
        assert state("--key", key, "--set=cursor=7").status == 0
    shown = json.loads(state("--key", ODD_KEY, "-ojson").stdout)
    assert (shown["key"], shown["checkpoints"]) == (ODD_KEY, {"cursor": 7})
    listed = state().stdout
    assert (len(listed.splitlines()), "\x1b[31m" in listed) == (3, False)

    assert state("--key", ODD_KEY, "--clear=all").status == 0
    assert rows(state().stdout)[1:] == [["acme", "cursor", "-"]]


def test_each_group_of_checkpoints_is_cleared_alone_and_a_backup_restores_the_keys(
    state, cli, kubeconfig, cluster, tmp_path
):
    def saved():
        overview = json.loads(state("-ojson").stdout)
        return [each.get("key", each["lease"]) for each in overview["keys"] + overview["shards"]]

    state("--key=acme", "--set=cursor=7")
    state("--shard=3", "--set=cursor=8")
    assert "no shard 8" in state("--shard=8").stderr
    assert saved() == ["acme", "mail.checkpoint-3-of-8"]
    state("--backup", backup := str(tmp_path / "backup.json"))
    state("--clear=by-number")
    assert saved() == ["acme"]
    state("--shard=3", "--set=cursor=8")
    state("--clear=by-key")
    assert saved() == ["mail.checkpoint-3-of-8"]

    elsewhere = ("--kubeconfig", kubeconfig, "-n", cluster.namespace())
    assert cli("state", "mail", "--restore", backup, *elsewhere).status == 0
    assert json.loads(cli("state", "mail", "-ojson", *elsewhere).stdout)["keys"] == [
        {
            "key": "acme",
            "lease": LeaseNames("mail").checkpoint_of(Key.of("acme")),
            "checkpoints": ["cursor"],
            "schedules": [],
        }
    ]


async def test_under_the_printed_role_cursors_outlive_their_leases_and_a_change_of_count(
    account, cli, cluster, namespace
):
    config, loaded = account("mail", "--shards")(), []
    for count, loads in [(8, 2), (5, 4)]:
        backend = KubernetesBackend(kubeconfig=config)
        shards = Shards("mail", count, keys=lambda: [ODD_KEY, "acme"], backend=backend)

        @shards.job
        async def feed(key, term):
            cursor = await term.load("cursor", default=0)
            await term.save("cursor", cursor + 1)
            loaded.append(cursor)
            await asyncio.Event().wait()

        async with shards.running():
            await eventually(lambda loads=loads: len(loaded) == loads)
            selection = ("-l", "aioleader/checkpoint", "--wait=false", "-n", namespace)
            await asyncio.to_thread(cluster.kubectl, "delete", "lease", *selection)
    assert loaded == [0, 0, 1, 1]
    listed = await asyncio.to_thread(cli, "state", "mail", "-ojson", "--kubeconfig", config)
    assert [each["key"] for each in json.loads(listed.stdout)["keys"]] == [ODD_KEY, "acme"]
    assert not cluster.requests(account_user(namespace, "app"), status=403, resource="leases")
