"""The fence's tests that take long, or need PgBouncer."""

import contextlib

import psycopg
import pytest

from tests.backends.postgres.fencing import CUT_OFF, History, begin, committed, install, write
from tests.backends.postgres.test_fence import as_guest, connect
from tests.support.postgres import pgbouncer

__all__ = ["connect"]


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "behind PgBouncer"])
@pytest.mark.parametrize("seed", [1, 2])
async def test_long_random_histories_keep_the_commits_in_order_and_harm_nobody_else(
    postgres, pooled, seed
):
    install(postgres)
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(pgbouncer(postgres, sessions=16))] if pooled else []
        history = History(postgres.url(*ports), seed)
        await history.run(postgres, terms=30, workers=12)
    print(history.outcomes)
    assert all(history.outcomes[each] for each in ("ended", "refused", "without a fence"))


@pytest.mark.parametrize("in_copy", [False, True], ids=["idle", "in COPY"])
async def test_behind_pgbouncer_only_the_earlier_terms_client_loses_its_connection(
    postgres, connect, in_copy
):
    with pgbouncer(postgres) as port:
        old, new, bystander = [await connect(postgres.url(port)) for _ in range(3)]
        await write(bystander, 5)  # The old leader then gets this very session.
        await begin(old, 5)
        if in_copy:
            old.pgconn.exec_(b"COPY writes FROM STDIN")
        await write(new, 6)
        await write(bystander, 6)
        with pytest.raises(CUT_OFF):
            await old.commit()
    assert committed(postgres) == [5, 6, 6]


async def test_a_role_that_may_not_end_a_frozen_transaction_is_told_the_remedy(postgres, connect):
    old, new = await begin(await connect(), 5), await as_guest(postgres, connect)
    remedy = f"(?s)session {old.info.backend_pid}.*pg_signal_backend"
    with pytest.raises(psycopg.errors.LockNotAvailable, match=remedy):
        await write(new, 6)
    await old.commit()
    await write(new, 6)
    assert committed(postgres) == [5, 6]
