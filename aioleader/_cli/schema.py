"""`aioleader schema`: the SQL that sets PostgreSQL up, for a role that may not do so itself."""

import click

from aioleader.backends._postgres.schema import grants, setup_script

LONGEST_ROLE = 63
"""In bytes. PostgreSQL would cut a longer name short, and might grant to another role."""


@click.command()
@click.option(
    "--role", "roles", metavar="ROLE", multiple=True, help="Let this role use it. Repeatable."
)
def schema_command(roles: tuple[str, ...]) -> None:
    """Print the SQL that sets PostgreSQL up, for psql.

    The PostgreSQL backend runs it by itself if its role may create a schema. Otherwise, have an
    administrator run it, with --role for the application's role. It is safe to run again.
    """
    for role in roles:
        if not role.isprintable() or not 0 < len(role.encode()) <= LONGEST_ROLE:
            raise click.UsageError(
                f"--role takes the name of a role, of 1 to {LONGEST_ROLE} bytes."
            )
    click.echo(f"BEGIN;\n\n{setup_script()}{''.join(map(grants, roles))}\nCOMMIT;")
