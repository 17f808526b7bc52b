"""Run the benchmarks, or some of them, and print the figures."""

import json
import os
import tempfile
import time
from pathlib import Path

import click

from benchmarks import footprint, handover, overlap, report
from benchmarks.arena import Arena
from tests.support.cluster import Cluster

PARTS = {
    part.__name__: part
    for part in (
        footprint.imports,
        handover.handover,
        handover.takeover,
        handover.cancellation,
        handover.crowd,
        overlap.overlap,
        footprint.many,
    )
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--trials", default=15, show_default=True)
@click.option("--samples", "samples_file", type=Path, help="Also save every sample here, as JSON.")
@click.option("--publish", is_flag=True, help="Rewrite the figures and the chart in docs/.")
def main(parts, trials, samples_file, publish):
    """Measure PARTS, or everything. A whole run takes 20 minutes, and 12 GB of memory."""
    if publish and parts:
        raise click.UsageError("figures compare only within one run: publish a whole one")
    samples = {}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        server = cluster.request("GET", "/version")
        for name in parts or PARTS:
            click.echo(f"{time.strftime('%X')} {name}", err=True)
            samples |= PARTS[name](Arena(cluster, Path(folder)), trials)
            if samples_file:
                samples_file.write_text(json.dumps(samples))
    if parts:
        click.echo(report.listing(samples))
        return
    tables = report.tables(samples, f"{server['major']}.{server['minor']}")
    click.echo(tables)
    if publish:
        report.publish(tables, samples)


main()
