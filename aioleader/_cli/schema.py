"""`aioleader schema`: the SQL that sets PostgreSQL up, for a role that may not do so itself."""

import click

from aioleader.backends._postgres.schema import grants, setup_script

LONGEST_ROLE = 63
"""In bytes. PostgreSQL would cut a longer name short, and might grant to another role."""


@click.command()
@click.option(
    "--role", "roles", metavar="ROLE", multiple=True, help="Let this role use it. Repeatable."
)
@click.option("--fence-only", is_flag=True, help="Only aioleader_fence, for any other backend.")
def schema_command(roles: tuple[str, ...], fence_only: bool) -> None:
    """Print the SQL that sets up the PostgreSQL backend and the fence, for psql.

    The PostgreSQL backend runs it by itself if its role may create a schema. Otherwise, have an
    administrator run it, with --role for the application's role. It is safe to run again.
    """
    for role in roles:
        if not role.isprintable() or not 0 < len(role.encode()) <= LONGEST_ROLE:
            raise click.UsageError(
                f"--role takes the name of a role, of 1 to {LONGEST_ROLE} bytes."
            )
    script = setup_script(fence_only=fence_only)
    script += "".join(grants(role, fence_only=fence_only) for role in roles)
    click.echo(f"BEGIN;\n\n{script}\nCOMMIT;")
