"""Flask and Django under gunicorn."""

import os
import re
import signal

import httpx
import psutil
import pytest

from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until

# Each application answers with its process and whether that leads.
APPLICATIONS = {
    "flask": """
import os, flask
from jobs import election
app = flask.Flask(__name__)
app.get("/")(lambda: [os.getpid(), election.is_leader])
""",
    "django": """
import os, django.conf, django.core.wsgi, django.db, django.http, django.urls
from jobs import election
def view(request):
    return django.http.JsonResponse([os.getpid(), election.is_leader], safe=False)
urlpatterns = [django.urls.path("", view)]
databases = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}}
django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES=databases)
app = django.core.wsgi.get_wsgi_application()
def query():  # Django refuses this on a thread that has an event loop.
    django.db.connection.cursor().execute("SELECT 1")
    django.db.connections.close_all()
election.job(lambda term: term.to_thread(query))
""",
}
LOG = "import logging; logging.basicConfig(level='INFO')"


@pytest.fixture
def gunicorn(python, folder):
    def start(application, *options):
        (folder / "app.py").write_text(LOG + application)
        port = free_port()
        server = python("-m", "gunicorn", "app:app", "--bind", f"{HOST}:{port}", *options)
        return server, f"http://{HOST}:{port}/"

    return start


def turns(server):
    """What the job has printed, with no line twice in a row."""
    found = re.findall(r"(sweeping|cleaning up) in (\d+)", server.stdout)
    steps = [(step, int(pid)) for step, pid in found]
    return [step for step, last in zip(steps, [None, *steps], strict=False) if step != last]


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("flask", ""),
        ("flask", "--preload --threads 2"),
        ("django", "--threads 2"),
        ("django", "--preload"),
    ],
)
def test_one_gunicorn_worker_runs_the_job_and_releases_on_sigterm(gunicorn, framework, options):
    server, url = gunicorn(APPLICATIONS[framework], "--workers", "2", *options.split())

    def wait_for_candidates(count):  # A worker that is still starting may miss a signal.
        wait_until(lambda: len(server.find("campaigning as")) == count, 90)

    wait_for_candidates(2)
    [(_, first)] = wait_until(lambda: turns(server))
    assert psutil.Process(first).ppid() == server.pid
    pid, leads = httpx.get(url, trust_env=False, timeout=30).json()
    assert leads == (pid == first)

    os.kill(first, signal.SIGTERM)
    wait_for_candidates(3)
    wait_until(lambda: len(turns(server)) == 3)
    server.signal(signal.SIGTERM)
    assert server.wait(60) == 0

    # The last worker may get a term as well, while the others stop.
    steps = turns(server)
    for (step, pid), following in zip(steps, [*steps[1:], None], strict=True):
        assert pid != server.pid
        assert step == "cleaning up" or following == ("cleaning up", pid)
    assert len(server.find("left the election, holding nothing")) == 3
    assert not server.find("Traceback|taking over")


START_ON_IMPORT = APPLICATIONS["flask"] + "from jobs import background; background.start()"


def test_an_election_started_on_import_in_a_gunicorn_worker_releases_without_any_hook(
    gunicorn, folder
):
    (folder / "gunicorn.conf.py").unlink()
    server, _ = gunicorn(START_ON_IMPORT)
    server.wait_for("sweeping", 90)
    server.signal(signal.SIGTERM)
    assert server.wait(60) == 0
    assert server.find("cleaning up")
    assert server.find("left the election, holding nothing")


def test_an_election_started_on_import_is_refused_in_the_gunicorn_master(gunicorn):
    server, _ = gunicorn(START_ON_IMPORT, "--preload")
    assert server.wait(90) == 1
    assert server.find("call start.. from post_worker_init")
    assert not server.find("campaigning")
