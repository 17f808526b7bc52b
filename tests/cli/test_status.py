import json
import os
import re
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from aioleader import BackendError
from aioleader._core.record import format_time
from aioleader._kube.client import Client
from tests.cli.leases import failing_first, spec
from tests.support.cluster import lease_rule
from tests.support.waiting import wait_until


def rows(output):
    return [re.split(r" {3,}", line) for line in output.splitlines()]


def test_status_shows_whether_a_lease_is_held_released_or_stale(
    cli, cluster, namespace, kubeconfig
):
    held = spec("go_1", acquired=7500, renewed=7260, duration=86400, transitions=4)
    cluster.create_lease(namespace, "held", held)
    cluster.create_lease(namespace, "stale", spec("go_2", acquired=180000, renewed=90000))
    cluster.create_lease(namespace, "released", spec("", renewed=3600, duration=1))
    cluster.create_lease(namespace, "ahead", spec("go_3", acquired=-7259, renewed=-7259))
    cluster.create_lease(namespace, "blank")
    result = cli("status", "--kubeconfig", kubeconfig)
    assert rows(result.stdout) == [
        ["NAME", "STATE", "HOLDER", "HELD", "RENEWED", "TRANSITIONS"],
        ["ahead", "held", "go_3", "0s", "in 2h", "0"],
        ["blank", "released", "<none>", "-", "-", "0"],
        ["held", "held", "go_1", "2h5m", "2h1m ago", "4"],
        ["released", "released", "<none>", "-", "1h ago", "0"],
        ["stale", "stale", "go_2", "2d2h", "1d1h ago", "0"],
    ]
    assert len({line.rindex(" ") for line in result.stdout.splitlines()}) == 1


def test_clocks_are_not_blamed_for_a_lease_that_has_no_renewal_time(
    cli, cluster, namespace, kubeconfig
):
    cluster.create_lease(namespace, "job", {"holderIdentity": "go_1"})
    result = cli("status", "--kubeconfig", kubeconfig)
    assert (rows(result.stdout)[1][1], result.stderr) == ("stale", "")


def test_json_gives_one_object_for_a_name_and_items_for_all(cli, cluster, namespace, kubeconfig):
    lease = spec("go_1", transitions=2)
    cluster.create_lease(namespace, "job", lease)
    one = json.loads(cli("status", "job", "--kubeconfig", kubeconfig, "-o", "json").stdout)
    assert one == {
        "name": "job",
        "state": "held",
        "holder": "go_1",
        "address": None,
        "acquireTime": lease["acquireTime"],
        "renewTime": lease["renewTime"],
        "leaseDurationSeconds": 600,
        "transitions": 2,
        "holderRank": None,
    }
    every = cli("status", "--kubeconfig", kubeconfig, "-o", "json").stdout
    assert json.loads(every) == {"items": [one]}


def test_no_command_lets_a_holder_inject_terminal_codes(cli, cluster, namespace, kubeconfig):
    cluster.create_lease(namespace, "job", spec("a\x1b]0;x\x07\r\n\x9b2J\u202e\x7fz"))
    for command in (["status"], ["status", "-ojson"], ["doctor", "job"], ["resign", "job"]):
        result = cli(*command, "--kubeconfig", kubeconfig)
        text = result.stdout + result.stderr
        assert "]0;x" in text
        assert text.replace("\n", "").isprintable()


def test_a_role_for_one_name_shows_that_lease_and_says_why_not_all(
    cli, cluster, namespace, account
):
    config = account("job")()
    missing = cli("status", "job", "--kubeconfig", config)
    assert (missing.status, missing.stdout) == (1, "")
    assert f"no Lease 'job' in namespace {namespace}" in missing.stderr
    cluster.create_lease(namespace, "job", spec("go_1"))
    assert rows(cli("status", "job", "--kubeconfig", config).stdout)[1][2] == "go_1"
    every = cli("status", "--kubeconfig", config)
    assert every.status == 1
    assert "give a NAME" in every.stderr


def test_watch_prints_each_change_of_leader_and_no_renewal(start, cluster, namespace, kubeconfig):
    watch = start("status", "--watch", "-o", "json", "--kubeconfig", kubeconfig)
    watch.wait_for("Waiting for a Lease", 60)
    wait_until(lambda: cluster.requests(verb="watch", namespace=namespace))
    cluster.create_lease(namespace, "job", spec("a"))
    watch.wait_for('"a"')
    changes = [{"renewTime": format_time(time.time())}, spec("", duration=1), spec("b"), spec("c")]
    for change in changes:
        cluster.patch_lease(namespace, "job", {"spec": change})
    watch.wait_for('"c"')
    cluster.patch_lease(namespace, "job", {"spec": {"leaseDurationSeconds": 1}})
    watch.wait_for("stale")
    cluster.delete_lease(namespace, "job")
    watch.wait_for("deleted")
    seen = [json.loads(line) for line in watch.stdout.splitlines()]
    assert [(each["state"], each["holder"]) for each in seen] == [
        ("held", "a"),
        ("released", None),
        ("held", "b"),
        ("held", "c"),
        ("stale", "c"),
        ("deleted", None),
    ]


def test_watch_polls_without_the_right_to_watch_and_outlasts_an_outage(
    start, cluster, namespace, proxy, tmp_path
):
    link = proxy()
    token = cluster.service_account(namespace, "app", [lease_rule("get", names=["job"])])
    config = cluster.kubeconfig(tmp_path / "config", token=token, port=link.port)
    cluster.create_lease(namespace, "job", spec("go_1"))
    watch = start("status", "job", "-w", "-n", namespace, env={"KUBECONFIG": config})
    watch.wait_for("go_1", 60)
    link.refuse()
    watch.wait_for("cannot see the Leases")
    cluster.patch_lease(namespace, "job", {"spec": spec("go_2")})
    link.heal()
    watch.wait_for("go_2")
    assert [row[3] for row in rows(watch.stdout)] == ["HOLDER", "go_1", "go_2"]


def test_the_local_backend_is_shown_and_watched_too(start, cli, local):
    empty = cli("status")
    assert (empty.status, empty.stdout) == (0, "")
    assert "No Leases in" in empty.stderr
    assert not Path(os.environ["AIOLEADER_LOCAL_PATH"]).exists()
    watch = start("status", "--watch")
    holder = start("run", "job", "--identity=me", "--", "sleep", "600")
    watch.wait_for("job +held +me")
    assert rows(cli("status").stdout)[1][:3] == ["job", "held", "me"]
    assert cli("status", "--backend=local", "-n", "elsewhere").stdout == ""
    holder.signal(signal.SIGTERM)
    watch.wait_for("job +released")
    watch.signal(signal.SIGTERM)
    watch.wait()
    assert "Traceback" not in watch.stderr


@pytest.mark.parametrize(("renewed", "noted"), [(0, False), (7200, True), (-7200, True)])
def test_status_says_when_its_result_depends_on_the_holders_clock(
    cli, cluster, namespace, kubeconfig, renewed, noted
):
    cluster.create_lease(namespace, "job", spec("a", renewed=renewed))
    assert ("--watch judges" in cli("status", "--kubeconfig", kubeconfig).stderr) == noted


@pytest.mark.parametrize("name", [[], ["job"]], ids=["all", "one"])
def test_status_retries_a_429(cli, cluster, namespace, kubeconfig, monkeypatch, name):
    cluster.create_lease(namespace, "job", spec("a"))
    busy = BackendError("too many requests", status=429)
    monkeypatch.setattr(Client, "request", failing_first(Client.request, busy, 2))
    result = cli("status", *name, "--kubeconfig", kubeconfig)
    assert (result.status, rows(result.stdout)[1][2]) == (0, "a")


def test_a_corrupt_row_is_named_and_the_others_are_shown(cli, start, local):
    assert start("run", "job", "--", "true").wait() == 0
    with closing(sqlite3.connect(os.environ["AIOLEADER_LOCAL_PATH"])) as database, database:
        database.execute("INSERT INTO leases VALUES ('default', 'bad', '{')")
    every, one = cli("status"), cli("status", "bad")
    assert (every.status, [row[0] for row in rows(every.stdout)]) == (0, ["NAME", "job"])
    assert (one.status, one.stdout) == (1, "")
    for result in (every, one):
        assert "corrupt row for default/bad" in result.stderr
