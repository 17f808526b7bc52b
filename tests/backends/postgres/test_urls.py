"""How users name a database, rightly and wrongly."""

import logging
import sys
import traceback

import pytest

from aioleader import BackendError, ConfigurationError, Election, leader
from aioleader._election.election import candidate_of
from aioleader.backends import PostgresBackend
from aioleader.backends._postgres.settings import read_settings
from tests.backends.postgres.replicas import open_store, write
from tests.support.paths import IMPORT_ROOT
from tests.support.ports import HOST, free_port
from tests.support.postgres import PASSWORD


async def test_every_spelling_of_a_url_leads_to_the_same_lease(postgres, monkeypatch):
    rest, port, name = (
        postgres.url().removeprefix("postgresql"),
        postgres.server.port,
        postgres.name,
    )
    async with open_store(None) as store:
        written, location = await write(store), store.location
    for variable in ("PGHOST", "PGPORT", "PGUSER", "PGDATABASE", "PGPASSWORD"):
        monkeypatch.delenv(variable)
    for dsn in (
        f"postgres{rest}",
        f" postgresql{rest}\r\n",
        f"postgresql+psycopg{rest}",
        f"postgresql+psycopg2{rest}?sslmode=disable",
        f"postgresql+asyncpg{rest}?ssl=disable&prepared_statement_cache_size=0",
        f"postgresql+asyncpg://{name}:{PASSWORD}@/{name}?host={HOST}:{port}",
        f"host={HOST} port={port} user={name} password={PASSWORD} dbname={name}",
    ):
        async with open_store(dsn) as store:
            assert (await store.read("work", timeout=30), store.location) == (written, location)


async def test_white_space_around_libpqs_variables_is_ignored(postgres, monkeypatch):
    monkeypatch.setenv("PGHOST", f"{HOST}\n")
    monkeypatch.setenv("PGDATABASE", f" {postgres.name}\r\n")
    monkeypatch.setenv("PGPASSWORD", f"{PASSWORD}\n")
    async with leader("work", backend="postgres"):
        assert postgres.sql("SELECT name FROM aioleader.leases") == [("work",)]


async def test_a_url_in_the_variable_or_the_option_chooses_postgresql(postgres, monkeypatch):
    monkeypatch.setenv("PGDATABASE", "another")
    monkeypatch.setenv("AIOLEADER_BACKEND", postgres.url() + "\n")
    async with leader("a"), leader("b", backend=postgres.url()):
        assert sorted(postgres.sql("SELECT name FROM aioleader.leases")) == [("a",), ("b",)]


def test_what_the_user_sets_wins_over_our_defaults(monkeypatch):
    assert read_settings("postgresql://db/shop").parameters["connect_timeout"] == "3"
    assert read_settings("postgresql://db?connect_timeout=9").parameters["connect_timeout"] == "9"
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "9")
    assert "connect_timeout" not in read_settings("postgresql://db/shop").parameters


def test_sqlalchemys_list_of_hosts_and_a_password_with_a_question_mark_are_understood():
    found = read_settings("postgresql+asyncpg://app:a?b&ssl=c@/shop?host=a:1&host=b:2&ssl=true")
    assert (found.server, found.parameters["password"]) == ("a,b:1,2", "a?b&ssl=c")
    assert found.parameters["sslmode"] == "require"


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://app:hunter@two@{HOST}/shop",
        f"postgresql://app:hunter/two@{HOST}/shop",
        f"postgresql://app:12/hunter@{HOST}/shop",
        f"postgresql://app:hunter%two@{HOST}/shop",
        f"postgresql://app:hunter@{HOST}:port/shop",
        f"postgresql://app:hunter@{HOST}/shop?colour=red",
        f"postgresql://app:hunter@{HOST}/shop\0",
        "postgresql://app:hunter@[::1/shop",
        f"mysql://app:hunter@{HOST}/shop",
        f"jdbc:postgresql://{HOST}/shop?password=hunter",
        f'"postgresql://app:hunter@{HOST}/shop"',
    ],
)
async def test_a_wrong_url_is_refused_with_the_right_form_and_without_its_password(url):
    for make_backend in (str, PostgresBackend):
        with pytest.raises(ConfigurationError, match="postgresql://") as refusal:
            async with leader("work", backend=make_backend(url), acquire_timeout=0):
                pass
        assert "hunter" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://db/shop&password=hunter",
        "postgresql://db/shop;Password=hunter",
        "postgresql://db?user=me@corp&password=hunter",
        "postgresql://db:5432?user=app&password=a@hunter",
        "host=db user= password=hunter",
        "host=db sslmode= password=hunter",
        "host=db;user=app;pwd=hunter",
        "dbname=postgresql://app:hunter@db/shop",
        "host=app:hunter@db",
    ],
)
def test_a_password_that_a_typing_error_has_put_into_another_setting_is_not_shown(dsn):
    with pytest.raises(ConfigurationError, match="postgresql://USER") as refusal:
        read_settings(dsn)
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("name", ["PGHOST", "PGDATABASE"])
def test_a_url_in_one_of_libpqs_variables_is_refused_and_not_shown(monkeypatch, name):
    monkeypatch.setenv(name, "postgresql://app:hunter@db/shop")
    with pytest.raises(ConfigurationError, match=name) as refusal:
        read_settings("")
    assert "hunter" not in str(refusal.value)


def test_the_options_do_not_show_the_url_to_a_tool_that_reports_local_variables():
    election = Election("work", backend="postgresql://app:hunter@db/shop")
    assert "hunter" not in repr(candidate_of(election).options)


async def test_services_and_the_tenants_of_one_pooler_do_not_share_what_a_process_remembers():
    locations = set()
    forms = ["service={}", "user=app.{} dbname=shop", "host=db service={}", "options=endpoint={}"]
    for dsn in (form.format(n) for form in [*forms, "host=db hostaddr=127.0.0.{}"] for n in (1, 2)):
        async with open_store(dsn) as store:  # This opens no connection.
            locations.add(store.location)
    assert len(locations) == 10


@pytest.mark.parametrize("dsn", ["", " \n", b"postgresql://", 5])
def test_a_dsn_that_is_empty_or_no_string_is_refused(dsn):
    with pytest.raises(ConfigurationError, match="give a string such as"):
        PostgresBackend(dsn)


async def test_each_failure_to_log_in_names_its_cause_and_never_the_password(postgres, caplog):
    caplog.set_level(logging.DEBUG)
    url = postgres.url()
    for wrong, refused, cause in [
        (url.replace(PASSWORD, f"{PASSWORD}-2"), True, "authentication failed.*Check the user"),
        (f"{url}_2", True, "does not exist. Create it"),
        (postgres.url(free_port()), False, "Connection refused"),
    ]:
        async with open_store(wrong) as store:
            with pytest.raises(BackendError, match=cause) as failure:
                await store.read("work", timeout=30)
        assert failure.value.refused is refused
        shown = [*traceback.format_exception(failure.value), store.place("work"), caplog.text]
        assert PASSWORD not in "".join(shown)


WITHOUT_THE_EXTRA = """
import sys, aioleader, aioleader._cli
assert "psycopg" not in sys.modules
sys.modules["psycopg"] = None
aioleader._cli.main()
"""


def test_without_the_extra_the_error_says_how_to_install_it(spawn):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, "status", "--backend=postgres"]
    child = spawn(command, cwd=IMPORT_ROOT)
    assert child.wait() == 1
    assert 'pip install ".[postgres]"' in child.stderr
