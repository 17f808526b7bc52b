"""`aioleader schema` and `aioleader doctor`, on a real PostgreSQL."""

import asyncio
import json

import pytest

from aioleader import leader
from tests.support.ports import free_port
from tests.support.postgres import PASSWORD


def doctor(cli, url, *flags):
    """The findings by the name of their check."""
    result = cli("doctor", "job", "--backend", url, "-o", "json", *flags)
    assert PASSWORD not in result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert result.status == (not report["ok"])
    return {
        each["check"]: "{verdict}: {detail}. {remedy}".format(**each) for each in report["checks"]
    }


async def test_doctor_creates_nothing_and_then_sees_the_holder(postgres, cli):

    found = await asyncio.to_thread(doctor, cli, postgres.url())
    assert "is a writable primary" in found["server"]
    assert "the first candidate creates it" in found["schema"]
    assert found["notify"].startswith("ok: notifications arrive")
    assert found["durability"].startswith("warn: fsync is off")
    assert postgres.sql("SELECT to_regnamespace('aioleader')") == [(None,)]
    async with leader("job", backend="postgres", identity="a"):
        found = await asyncio.to_thread(doctor, cli, "postgres", "--fast-failover")
    assert found["schema"].startswith("ok: format 1")
    assert found["rights"].startswith("ok")
    assert "held by a" in found["lease"]
    assert "round trip" in found
    assert found["failover"].startswith("fail: fast failover does nothing")


async def test_a_role_that_may_not_create_tables_is_given_the_command_that_mends_it(
    postgres, cli, run
):

    role = postgres.new_role()
    url, remedy = postgres.url(user=role), f"aioleader schema --role {role}"
    for check in ("schema", "rights"):
        found = (await asyncio.to_thread(doctor, cli, url))[check]
        assert (found[:4], remedy in found) == ("fail", True)
        result = await run("state", "job", "--set", "k=1", "--backend", url)
        assert (result.status, remedy in result.stderr) == (1, True)
        postgres.sql((await run("schema")).stdout)  # Now the tables exist, without the rights.
    postgres.sql((await run(*remedy.split()[1:])).stdout)
    async with leader("job", backend=url) as term:
        await term.save("cursor", 1)
    assert (await asyncio.to_thread(doctor, cli, url))["rights"].startswith("ok")


@pytest.mark.parametrize("may_create", [True, False], ids=["in public", "not in public"])
def test_the_fence_can_be_installed_alone_and_again(postgres, cli, may_create):
    role = postgres.new_role()
    installer = postgres.name if may_create else postgres.new_role()
    postgres.sql(f"GRANT CREATE ON DATABASE {postgres.name} TO {installer}")
    for _ in range(2):
        postgres.sql(
            f"SET ROLE {installer};" + cli("schema", "--fence-only", "--role", role).stdout
        )
    function = "aioleader_fence" if may_create else "aioleader.fence"
    postgres.sql(f"SET ROLE {role}; SELECT {function}('billing', 5)")
    assert postgres.sql("SELECT name, token FROM aioleader.fences") == [("billing", 5)]
    assert postgres.sql("SELECT to_regclass('aioleader.leases')") == [(None,)]


def test_the_rights_to_the_fence_alone_do_not_reach_the_leases(postgres, cli):
    role = postgres.new_role()
    postgres.sql(cli("schema").stdout)
    postgres.sql(cli("schema", "--fence-only", "--role", role).stdout)
    granted = "SELECT DISTINCT table_name FROM information_schema.table_privileges WHERE grantee=%s"
    assert postgres.sql(granted, [role]) == [("fences",)]


@pytest.mark.parametrize("table", ["deleted", "durations", "fences"])
def test_doctor_checks_the_rights_to_the_fence_and_to_every_other_table(postgres, cli, table):
    role = postgres.new_role()
    postgres.sql(cli("schema", "--role", role).stdout)
    postgres.sql(f"REVOKE INSERT ON aioleader.{table} FROM {role}")
    assert doctor(cli, postgres.url(user=role))["rights"].startswith("fail")


def test_a_role_with_an_odd_name_is_quoted_and_one_that_is_too_long_is_refused(postgres, cli):
    role = f'{postgres.name}"; DROP'
    postgres.sql(f'CREATE ROLE "{postgres.name}""; DROP"')
    postgres.sql(cli("schema", "--role", role).stdout)
    assert postgres.sql("SELECT has_table_privilege(%s, 'aioleader.leases', 'UPDATE')", [role]) == [
        (True,)
    ]
    for wrong in ("", "r" * 64, "a\nb"):
        assert cli("schema", "--role", wrong).status == 2


def test_doctor_names_a_newer_schema_a_read_only_server_and_one_that_is_down(postgres, cli):
    postgres.sql(cli("schema", "--role", postgres.name).stdout)
    postgres.sql("UPDATE aioleader.meta SET format = 2")
    assert "Upgrade aioleader" in doctor(cli, postgres.url())["schema"]
    postgres.sql(f"ALTER ROLE {postgres.name} SET default_transaction_read_only = on")
    assert "is read-only" in doctor(cli, postgres.url())["server"]
    assert "Connection refused" in doctor(cli, postgres.url(free_port()))["server"]


@pytest.mark.parametrize(
    "flags",
    [["--backend=mysql://app:hunter@db"], ["--backend=postgres://app:hunter@db", "--context=a"]],
)
def test_a_wrong_backend_flag_is_refused_without_showing_its_password(cli, flags):
    result = cli("status", *flags)
    assert (result.status, "hunter" in result.stderr) == (2, False)
