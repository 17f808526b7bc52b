"""Installed code is a library's, unless it is the application itself. These are real processes."""

import sys

import pytest

SHOP = """
import asyncio
from aioleader import Election, leader
import pool, reports
from shop import helpers

def start_all(*_):
    return {
        "the application's module": asyncio.create_task(asyncio.Event().wait()),
        "another module of its package": helpers.start(),
        "another package of its distribution": reports.start(),
        "a library": pool.start(),
    }

async def in_a_job(election):
    started = asyncio.Queue()
    @election.job
    async def job(term):
        started.put_nowait(start_all())
    async with election.running():
        return await started.get()

async def in_lead(election):
    async with election.running(), election.lead():
        return start_all()

async def in_leader(_):
    async with leader("work", backend="local"):
        return start_all()

async def in_a_route(election):
    import fastapi, httpx
    from aioleader.fastapi import require_leader
    app, started = fastapi.FastAPI(), asyncio.Queue()
    @app.get("/", dependencies=[fastapi.Depends(require_leader(election))])
    async def route():
        started.put_nowait(start_all())
        await asyncio.Event().wait()
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
    async with election.running():
        while not election.is_leader:
            await asyncio.sleep(0)
        request = asyncio.create_task(client.get("/"))
        tasks = await started.get()
    await request
    return tasks

async def report(case):
    from platform_team import election
    for name, task in (await case(election)).items():
        print("work:" if task.done() else "no work:", name)

def main(case):
    asyncio.run(report(globals()[case]))
"""
STARTS_A_TASK = "import asyncio\ndef start(): return asyncio.create_task(asyncio.Event().wait())"
# Another distribution makes the election, so only the job, the block or the route shows which
# package is the application.
ELECTION = """
from aioleader import Election
election = Election("work", backend="local", shutdown_grace=0.1)
"""
DISTRIBUTIONS = {
    "shop": {
        "shop/__init__.py": "",
        "shop/cli.py": SHOP,
        "shop/helpers.py": STARTS_A_TASK,
        "reports/__init__.py": STARTS_A_TASK,
    },
    "platform_team": {"platform_team.py": ELECTION},
    "pool": {
        "pool/__init__.py": "from pool.workers import start",
        "pool/workers.py": STARTS_A_TASK,
    },
}
CONSOLE_SCRIPT = "import sys\nfrom shop.cli import main\nsys.exit(main(sys.argv[1]))"


def lay_out(folder, names, *, installed):
    """Write the files as pip does, or else as they lie in a checkout."""
    for name in names:
        files = dict(DISTRIBUTIONS[name])
        if installed:
            record = f"{name}-1.0.dist-info/RECORD"
            files[record] = "".join(f"{path},,\r\n" for path in [*files, record])
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)


@pytest.mark.parametrize(
    ("folder", "is_installed", "case"),
    [
        *(("site-packages", True, case) for case in ("in_a_job", "in_lead", "in_leader")),
        ("site-packages", True, "in_a_route"),
        ("target", True, "in_a_job"),  # pip install --target target .
        ("target", False, "in_a_job"),  # pip install --target . -r requirements.txt
    ],
)
def test_only_the_applications_tasks_are_work(spawn, tmp_path, folder, is_installed, case):
    lay_out(tmp_path / folder, ["shop"], installed=is_installed)
    lay_out(tmp_path / folder, ["platform_team", "pool"], installed=True)
    (tmp_path / "run-shop").write_text(CONSOLE_SCRIPT)
    shop = spawn(
        [sys.executable, tmp_path / "run-shop", case], env={"PYTHONPATH": tmp_path / folder}
    )
    assert shop.wait(90) == 0
    assert shop.stdout.splitlines() == [
        "work: the application's module",
        "work: another module of its package",
        "work: another package of its distribution",
        "no work: a library",
    ]
