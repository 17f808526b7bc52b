"""What aioleader costs in CPU, memory, connections and import time."""

import json
import subprocess
import sys
from collections import defaultdict

from benchmarks.arena import FLOOR, OURS, program
from tests.support.paths import CHECKOUT


def many(arena, trials, runs=((OURS, 1000, 120), (OURS, 100, 20), (FLOOR, 1000, 20))):
    """Measure each case once, since one run already has thousands of renewals."""
    samples = {}
    for elector, count, seconds in runs:
        arena.cluster.request(
            "DELETE", f"/apis/coordination.k8s.io/v1/namespaces/{arena.namespace}/leases"
        )
        kubeconfig, kind = arena.kubeconfig(elector, "many"), "ours" if elector == OURS else "floor"
        with program("many", kind, kubeconfig, count, seconds) as process:
            result = json.loads(process.wait_for("^{", seconds + 120).text)
        sent = arena.cluster.requests(arena.user(elector, "many"), since=result["since"])
        renewals = sum(r.verb == "update" and r.time < result["until"] for r in sent)
        result |= {"cpu": result["cpu"] / renewals, "renewals": renewals}
        for measure in ("all_lead", "lost", "connections", "rss", "cpu", "renewals"):
            samples[f"many/{measure}/{elector}/{count}"] = [result[measure]]
    return samples


def tasks(arena, trials):
    with program("tasks", arena.kubeconfig(OURS, "tasks"), arena.new_lease(), trials) as process:
        samples = json.loads(process.wait_for("^{", 60 + 20 * trials).text)
    return {f"tasks/{key}": values for key, values in samples.items()}


def imports(arena, trials):
    timed = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    programs = {
        "import/aioleader": timed.format("aioleader"),
        "import/dependencies": timed.format("asyncio, anyio, attrs"),
        "rss/import": "import kubernetes_asyncio, psutil; print(psutil.Process().memory_info()[0])",
    }
    samples = defaultdict(list)
    for _ in range(trials + 1):
        for key, code in programs.items():
            output = subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT)
            samples[key].append(float(output))
    # The first sample is dropped, since that run writes the bytecode.
    return {key: values[1:] for key, values in samples.items()}
