"""The samples as tables and a chart."""

import os
import platform
import re
from importlib.metadata import version
from statistics import median

from benchmarks import outage, targets
from benchmarks.arena import ELECTORS, FLOOR, GO, OURS, PYTHON_PEERS
from benchmarks.figures import figure
from benchmarks.overlap import FAULTS
from benchmarks.shards import COUNTS, ELECTIONS, SHARDS
from tests.support.paths import CHECKOUT


def listing(samples):
    return "\n".join(f"{key:45} {figure(values)}" for key, values in sorted(samples.items()))


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def targets_table(samples):
    rows = [[*row, "met" if met else "**missed**"] for *row, met in targets.rows(samples)]
    return _table(["Measure", "Result", "Target", ""], rows)


def _results_table(samples):
    """Like `targets_table`, but it names only the targets that were missed."""
    in_outage_table = {row[0] for row in targets.outage(targets.Samples(samples))}
    rows = [
        [title, result if met else f"{result}. **Target: {target}**"]
        for title, result, target, met in targets.rows(samples)
        if not (met and title in in_outage_table)
    ]
    return _table(["Measure", "Result"], rows)


def tables(samples, kubernetes):
    def across(title, key, unit):
        return [title, *(figure(samples.get(f"{key}/{elector}"), unit) for elector in ELECTORS)]

    peers = [
        across("SIGTERM to the successor's first step", "sigterm", "s"),
        across("SIGKILL: takeover past last renewal + 15 s", "sigkill", "s"),
        across("Leader's requests a minute", "requests/leader", ""),
        across("Follower's requests a minute", "requests/follower", ""),
        across("Resident memory", "rss", "MB"),
    ]
    overlaps = [across(fault[0].upper() + fault[1:], f"overlap/{fault}", "s") for fault in FAULTS]
    sharding = [
        [title, *(figure(samples.get(key.format(*kind)), unit) for kind in COUNTS.items())]
        for title, key, unit in [
            ("A replica's requests in a retry period", "shards/requests/{}/{}", ""),
            ("The most loaded replica's lead", "shards/imbalance/{}/{}", ""),
            ("Shards that a fourth replica gets", "shards/join/{}", ""),
            ("A shard's pause after a graceful stop", "shards/pause/{}", "ms"),
            ("A rollout's moves for each shard", "shards/rollout/{}", ""),
        ]
    ]
    versions = ", ".join(f"{name} {version(name)}" for name in PYTHON_PEERS)
    return "\n\n".join(
        [
            f"Measured on {os.cpu_count()} {platform.machine()} cores, with {platform.system()}, "
            f"Python {platform.python_version()}, Kubernetes and client-go {kubernetes}, "
            f"{versions}. Each cell is the median (lowest to highest) of "
            f"{len(samples[f'sigterm/{OURS}'])} trials, or of "
            f"{len(samples[f'sigkill/{OURS}'])} for a fault. A target is shown where it is missed.",
            _results_table(samples),
            "### Beside other electors",
            _table(["", *ELECTORS], peers),
            "### Seconds with two leaders",
            _table(["Fault", *ELECTORS], overlaps),
            "### Shards on three replicas, beside an election for each",
            _table(["", f"{COUNTS[SHARDS]} shards", f"{COUNTS[ELECTIONS]} elections"], sharding),
            "### An outage of the API server",
            _outage_table(samples),
        ]
    )


def _outage_table(samples):
    def row(title, key, unit="s"):
        return [title, *(figure(samples.get(f"outage/{key}/{of}"), unit) for of in outage.COUNTS)]

    names = {
        outage.DEFAULT: "Default timings",
        outage.LONG: "Long lease",
        outage.POSTGRES: "PostgreSQL",
    }
    rows = [
        row(f"{name}: {title}", f"{key}/{setting}", unit)
        for setting, name in names.items()
        for title, key, unit in [
            ("terms lost", "lost", ""),
            ("longest gap in the work", "gap", "s"),
        ]
    ]
    rows += [
        row("Long lease: pause after a kill before the outage", "kill before"),
        row("Long lease: pause after a kill during it, past the server's return", "kill during"),
        row("Long lease: pause after a kill after it", "kill after"),
        row("PostgreSQL: pause after a kill during it", "kill on postgres"),
    ]
    length = figure(samples.get("outage/length"), "s")
    return _table([f"Outage: {length}", "An election", f"{outage.COUNTS['shards']} shards"], rows)


def publish(text, samples):
    page = CHECKOUT / "docs" / "benchmarks.md"
    between = r"(?s)(?<=<!-- figures -->\n).*(?=\n<!-- end of figures -->)"
    page.write_text(re.sub(between, lambda _: text, page.read_text()))
    _chart(samples, CHECKOUT / "docs" / "images" / "handover.svg")


def _chart(samples, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aioleader"})
    names = [*reversed(PYTHON_PEERS), GO, OURS, FLOOR]
    chart = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes = chart.subplots()
    for row, name in enumerate(names):
        gaps = samples[f"sigterm/{name}"]
        colour, middle = "#0b63b6" if name == OURS else "#777777", median(gaps)
        axes.plot(gaps, [row] * len(gaps), "o", color=colour, alpha=0.35, markeredgewidth=0)
        axes.plot(middle, row, "|", color=colour, markersize=18, markeredgewidth=2)
        axes.text(max(gaps) * 1.3, row, figure([middle], "ms" if middle < 1 else "s"), va="center")
    axes.set(xscale="log", xlim=(0.003, 80), ylim=(-0.6, len(names) - 0.4))
    axes.set_xticks([0.01, 0.1, 1, 10], ["10 ms", "100 ms", "1 s", "10 s"])
    axes.set_yticks(range(len(names)), [{FLOOR: "bare aiohttp"}.get(name, name) for name in names])
    axes.set_title(
        "From SIGTERM to the successor's first step: each trial, and the median", size=10
    )
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})
