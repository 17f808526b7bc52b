"""Run the benchmarks, or some of their parts, and print the figures.

A part is a function of an `Arena` and a number of trials, which returns lists of samples by name.
To add one, list it in `PARTS`, and give it rows in `targets.py`.
"""

import json
import os
import tempfile
import time
import traceback
from pathlib import Path

import click

from benchmarks import (
    choosing,
    failover,
    footprint,
    handover,
    jobs,
    load,
    locks,
    options,
    outage,
    overlap,
    postgres,
    report,
    scale,
    shards,
    sizes,
    web,
)
from benchmarks.arena import Arena
from tests.support.cluster import Cluster

PARTS = {
    part.__name__: part
    for part in (
        footprint.imports,
        footprint.tasks,
        handover.handover,
        handover.takeover,
        handover.cancellation,
        handover.crowd,
        locks.lock_cost,
        locks.lock_turns,
        locks.lock_memory,
        overlap.overlap,
        footprint.many,
        load.slow,
        load.overload,
        jobs.jobs,
        jobs.triggers,
        jobs.runs_at_once,
        sizes.large_calls,
        sizes.large_commands,
        failover.crash_pods,
        outage.outage,
        failover.crash_local,
        options.options,
        shards.shards_at_rest,
        shards.shards_moves,
        shards.shards_crash,
        shards.shards_footprint,
        shards.keys_footprint,
        shards.keys_handover,
        scale.unrelated_leases,
        scale.unrelated_writes,
        scale.start_together,
        scale.most_members,
        scale.lookups,
        choosing.successor,
        choosing.terminating,
        web.forwarding,
        web.routing,
        postgres.postgres_handover,
        postgres.postgres_many,
        postgres.postgres_fence,
    )
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--trials", default=15, show_default=True, help="Each fault gets a third as many.")
@click.option(
    "--samples",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep each part's samples in this folder, and report on all that it holds. With no "
    "PARTS, run only those that it lacks.",
)
@click.option("--publish", is_flag=True, help="Rewrite the figures and the chart in docs/.")
def main(parts, trials, folder, publish):
    """Measure PARTS, or everything. A whole run takes about an hour, and 12 GB of memory.

    A part that fails does not stop the others, and nothing is published until it has run.
    """
    folder = folder or Path(tempfile.mkdtemp(prefix="aioleader-samples-"))
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{name}.json" for name in PARTS}
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    parts = parts or [name for name in PARTS if name not in results]
    missing = [name for name in PARTS if name not in results and name not in parts]
    if publish and missing:
        raise click.UsageError(f"only a whole set is published, and {missing} would be missing")
    click.echo(f"The samples are kept in {folder}.", err=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    failed = []
    for name in parts:
        try:
            results[name] = run(name, trials)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            files[name].write_text(json.dumps(results[name]))

    samples = {key: each for result in results.values() for key, each in result["samples"].items()}
    if missing or failed:
        click.echo(f"{report.listing(samples)}\n\n{report.targets_table(samples)}")
    else:
        tables = report.tables(samples, results["handover"]["kubernetes"])
        click.echo(f"{tables}\n\n{report.targets_table(samples)}")
        if publish:
            report.publish(tables, samples)
    if failed:
        again = " ".join(failed)
        raise click.ClickException(f"Some parts failed. Run again with: --samples {folder} {again}")


def run(name, trials):
    """Each part has a server of its own, so that its figures do not depend on what ran before."""
    click.echo(f"{name}: ", nl=False, err=True)
    began = time.monotonic()
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        server = cluster.request("GET", "/version")
        samples = PARTS[name](Arena(cluster, Path(folder)), trials)
    click.echo(f"{time.monotonic() - began:.0f} s", err=True)
    return {"kubernetes": f"{server['major']}.{server['minor']}", "samples": samples}


main()
