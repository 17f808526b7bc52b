"""The README's example, with a job of ordinary asyncio code, as three replicas on the API server.

Each part of the work writes a line to one log for as long as it runs. The order of those lines
shows whether two replicas ever worked at once.
"""

import itertools
import json
import os
import signal
import sys
import time

from tests.support.manual import examples
from tests.support.waiting import wait_until

JOB = """
@election.job
async def work(term):
    background = asyncio.create_task(poll())
    await asyncio.to_thread(export)
    await asyncio.gather(consume("a"), consume("b"))
    await (await asyncio.create_subprocess_exec("pg_dump", "shop")).wait()
"""
CHANGES = {
    'Election("billing")': 'Election("billing", lease_duration=6)',  # Else a cut-off takes 15 s.
    '"30 2 * * *", tz="Europe/Berlin"': "every=1",
    'print("billing", run.due.date())': "await bill(run)",
    "asyncio.sleep(5)": "asyncio.Event().wait()",
    "async def main():": f"{JOB}\nasync def main():",
}

# The job goes as far as the part that the file `part` names when the term begins, and stays there.
# That part goes on for 0.6 s after it is told to stop, which is longer than a run takes.
HELPERS = r"""
import asyncio, os, pathlib, time

def log(entry):
    with open("log", "a") as file:
        file.write(f"{os.environ['REPLICA']} {entry}\n")

async def keep_logging(entry, cleanup_steps):
    try:
        while True:
            log(entry)
            await asyncio.sleep(0.05)
    finally:
        for _ in range(cleanup_steps):
            await asyncio.sleep(0.05)
            log(entry)

async def poll():
    await keep_logging("task", 2)

def export():
    global part
    part, term, steps = pathlib.Path("part").read_text(), election.term, 12
    while part == "stuck thread" or (part == "thread" and steps):
        log(part)
        steps -= term.stopping
        time.sleep(0.05)

async def consume(name):
    if part == "gather b":
        await keep_logging(f"gather {name}", 12 if name == "b" else 0)

async def bill(run):
    log(f"begins {run.due}")
    await asyncio.sleep(0.3)
    log(f"ends {run.due}")
"""
PG_DUMP = """#!/bin/sh
step() { echo "$REPLICA child process" >> log; sleep 0.1; }
trap 'step; step; step; step; step; step; exit' TERM
while :; do step; done
"""


def write_programs(folder):
    (example,) = examples("README.md")
    code = example.code
    for old, new in CHANGES.items():
        assert code.count(old) == 1
        code = code.replace(old, new)
    (folder / "app.py").write_text(HELPERS + code)
    (folder / "pg_dump").write_text(PG_DUMP)
    (folder / "pg_dump").chmod(0o755)
    (folder / "log").touch()


def test_the_readme_example_never_overlaps_through_resignations_a_sigterm_and_a_cut_off(
    spawn, cluster, namespace, proxy, tmp_path
):
    def start(name):
        config = cluster.kubeconfig(tmp_path / name, namespace=namespace, port=proxies[name].port)
        env = {"REPLICA": name, "KUBECONFIG": config, "AIOLEADER_BACKEND": "kubernetes"}
        env["PATH"] = f"{tmp_path}:{os.defpath}"
        return spawn([sys.executable, "app.py"], env=env, cwd=tmp_path)

    def log():
        whole_lines = (tmp_path / "log").read_text().split("\n")[:-1]
        return [line.split(" ", 1) for line in whole_lines]

    def next_to_log(start_of_entry, *, other_than=None):
        def writer():
            found = (name for name, entry in log()[seen:] if entry.startswith(start_of_entry))
            return next((name for name in found if name != other_than), None)

        seen = len(log())
        return wait_until(writer, 60)

    def resign(_):
        annotations = cluster.lease(namespace, "billing")["metadata"]["annotations"]
        request = {"v": 1, "term": json.loads(annotations["aioleader/term"])["term"]}
        patch = {"metadata": {"annotations": {"aioleader/resign": json.dumps(request)}}}
        cluster.patch_lease(namespace, "billing", patch)

    def terminate(name):
        replicas[name].signal(signal.SIGTERM)

    def cut_off(name):
        before_the_cut.extend(log())
        proxies[name].black_hole()

    write_programs(tmp_path)
    (tmp_path / "part").write_text("thread")
    proxies, before_the_cut = {name: proxy() for name in "xyz"}, []
    replicas = {name: start(name) for name in proxies}
    leaders = [next_to_log("thread")]
    for end_the_term, next_part in [
        (resign, "gather b"),
        (resign, "child process"),
        (resign, "gather b"),
        (terminate, "stuck thread"),
        (cut_off, "child process"),
    ]:
        (tmp_path / "part").write_text(next_part)
        next_to_log("begins")  # So that the term ends in the middle of a run.
        end_the_term(leaders[-1])
        leaders.append(next_to_log(next_part, other_than=leaders[-1]))
    time.sleep(0.3)  # If the last of the old work still ran, it would write meanwhile.

    assert [name for name, _ in itertools.groupby(name for name, _ in log())] == leaders
    entries = [entry for _, entry in before_the_cut]
    assert {"task", "thread", "gather a", "gather b", "child process"} <= set(entries)
    begun = [entry.removeprefix("begins ") for entry in entries if entry.startswith("begins")]
    assert sorted(set(begun)) == begun
    assert all(f"ends {due}" in entries for due in begun[:-1])
    assert (replicas[leaders[3]].wait(), replicas[leaders[4]].wait()) == (143, 1)
