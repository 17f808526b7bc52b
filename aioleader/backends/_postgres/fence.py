"""The fence's SQL, for applications that install it in a migration of their own."""

from aioleader.backends._postgres.schema import setup_script


def fence_sql() -> str:
    """The SQL that installs `aioleader_fence` in a PostgreSQL database, for your own migration.

    It has several statements, so run it without parameters, and in one transaction. It is safe to
    run again. This function does not need the extra `[postgres]`.
    """
    return setup_script(fence_only=True)
