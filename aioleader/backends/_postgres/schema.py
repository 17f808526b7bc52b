"""The SQL that sets a database up, for the backend itself and for `aioleader schema`."""

from importlib.resources import files

FORMAT = 1
"""The format that `schema.sql` creates, and the newest that this version can use."""

SCRIPTS = ("schema.sql",)
"""They run in this order, in one transaction. Each has to be safe to run again."""

_GRANTS = """
GRANT USAGE ON SCHEMA aioleader TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA aioleader TO {role};
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA aioleader TO {role};
"""


def setup_script() -> str:
    return "\n".join(files(__package__).joinpath(name).read_text("utf-8") for name in SCRIPTS)


def grants(role: str) -> str:
    """The statements that let `role` use what `setup_script` creates."""
    return _GRANTS.format(role='"' + role.replace('"', '""') + '"')
