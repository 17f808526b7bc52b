"""What checkpoints and schedules cost."""

import json

from benchmarks.arena import OURS, WITH_SCHEDULES, WITH_STATE, program
from benchmarks.handover import IDLE, handover


def jobs(arena, trials, idle=IDLE):
    """Each figure is set against a plain one of the same run, on the same server."""
    leases = arena.new_lease(), arena.new_lease()
    with program("saves", arena.kubeconfig(OURS, "saves"), *leases, trials) as process:
        samples = json.loads(process.wait_for("^{", 60 + 10 * trials).text)
    samples |= handover(arena, trials, [OURS, WITH_STATE, WITH_SCHEDULES], idle)
    return {f"jobs/{key}": values for key, values in samples.items()}
