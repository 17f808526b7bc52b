"""The samples as tables and a chart."""

import os
import platform
import re
from importlib.metadata import version
from statistics import median

from benchmarks.arena import ELECTORS, FLOOR, GO, OURS, PYTHON_PEERS
from benchmarks.overlap import FAULTS
from tests.support.paths import CHECKOUT

_UNITS = {"ms": 1e3, "s": 1, "MB": 1e-6, "": 1}


def figure(values, unit=""):
    """The median, with the lowest and the highest."""
    if not values:
        return "not measured"
    middle, low, high = (_number(f(values) * _UNITS[unit]) for f in (median, min, max))
    return f"{middle} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 5):.3g}"


def listing(samples):
    return "\n".join(f"{key:45} {figure(values)}" for key, values in sorted(samples.items()))


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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
    targets = [[*row, "met" if met else "**missed**"] for *row, met in _targets(samples)]
    versions = ", ".join(f"{name} {version(name)}" for name in PYTHON_PEERS)
    return "\n\n".join(
        [
            f"Measured on {os.cpu_count()} {platform.machine()} cores, with {platform.system()}, "
            f"Python {platform.python_version()}, Kubernetes and client-go {kubernetes}, "
            f"{versions}. Each cell is the median (lowest to highest) of "
            f"{len(samples[f'sigterm/{OURS}'])} trials.",
            "### Targets",
            _table(["Measure", "Result", "Target", ""], targets),
            "### Beside other electors",
            _table(["", *ELECTORS], peers),
            "### Seconds with two leaders",
            _table(["Fault", *ELECTORS], overlaps),
        ]
    )


def _targets(samples):
    """Each row: the measure, the result, the target, and whether it is met."""

    def mid(key):
        return median(samples[key])

    def ratio(title, key, base, unit, limit):
        times = mid(key) / mid(base)
        result = f"{figure(samples[key], unit)}: {times:.2f} x {figure(samples[base], unit)}"
        return title, result, f"at most {limit} x", times <= limit

    def under(title, key, unit, limit):
        met = mid(key) * _UNITS[unit] <= limit
        return title, figure(samples[key], unit), f"at most {limit} {unit}".strip(), met

    ours, big, small = f"sigterm/{OURS}", f"{OURS}/1000", f"{OURS}/100"
    faster = mid(f"sigterm/{GO}") / mid(ours)
    each_adds = (mid(f"many/rss/{big}") - mid(f"many/rss/{small}")) / 900 / 1000
    return [
        ("Handover, against client-go", f"{faster:.0f} x faster", "100 x", faster >= 100),
        ratio("Handover, against the floor", ours, f"sigterm/{FLOOR}", "ms", 1.5),
        under("Killed leader: takeover past one duration", f"sigkill/{OURS}", "ms", 100),
        under("Frozen leader: takeover past one duration", f"sigstop/{OURS}", "ms", 100),
        under("Cancellation after the deadline", "cancel", "ms", 10),
        under("Leader's requests a minute (30 renewals)", f"requests/leader/{OURS}", "", 30),
        under("Follower's requests a minute", f"requests/follower/{OURS}", "", 0.99),
        ratio("Handover among 50, against two", "crowd/sigterm", ours, "ms", 5),
        under("Among 50: conflicts after the first second", "crowd/late conflicts", "", 0),
        under("1,000 elections: until all lead", f"many/all_lead/{big}", "s", 15),
        under("1,000 elections: terms lost in 2 minutes", f"many/lost/{big}", "", 0),
        under("1,000 elections: connections", f"many/connections/{big}", "", 40),
        ratio(
            "CPU a renewal, against the floor", f"many/cpu/{big}", f"many/cpu/{FLOOR}/1000", "ms", 3
        ),
        ratio(
            "CPU a renewal, 1,000 against 100", f"many/cpu/{big}", f"many/cpu/{small}", "ms", 1.2
        ),
        ("Memory that an election adds", f"{each_adds:.0f} KB", "under 50 KB", each_adds < 50),
        ratio(
            "Memory, against importing kubernetes_asyncio", f"rss/{OURS}", "rss/import", "MB", 1.1
        ),
        ratio(
            "Import, against asyncio, anyio and attrs",
            "import/aioleader",
            "import/dependencies",
            "ms",
            1.5,
        ),
    ]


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
