"""The SQL that sets a database up, for the backend itself and for `aioleader schema`."""

FORMAT = 1
"""The format that `schema.sql` creates, and the newest that this version can use."""

_GRANTS = """
GRANT USAGE ON SCHEMA aioleader TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role};
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA aioleader TO {role};
"""


def setup_script(*, fence_only: bool = False) -> str:
    """Statements to run in one transaction. Each has to be safe to run again."""
    from importlib.resources import files  # Here, as it would slow `import aioleader` down.

    names = ["prepare.sql", *([] if fence_only else ["schema.sql"]), "fence.sql"]
    return "\n".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)


def grants(role: str, *, fence_only: bool = False) -> str:
    """The statements that let `role` use what `setup_script` creates."""
    tables = "aioleader.fences" if fence_only else "ALL TABLES IN SCHEMA aioleader"
    return _GRANTS.format(tables=tables, role='"' + role.replace('"', '""') + '"')
