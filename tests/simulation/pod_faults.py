"""The faults that meet fast failover. They are called as those of `faults` are."""


def _runs_in_its_pod(process):
    return process.pod.process is process


def lost_container(process, _):
    """A runtime reports a container that it has lost as ended, with its message and any code."""
    if _runs_in_its_pod(process):
        process.pod.end_container("Unknown", 137)


def lost_shim(process, _):
    """The runtime makes up an exit code, and gives the reason that a real exit would have."""
    if _runs_in_its_pod(process):
        reason = process.world.random.choice(["Error", "OOMKilled"])
        process.pod.end_container(reason, process.world.random.choice([255, 255, -1, 128]))


def first_process_dies(process, _):
    """Where processes are shared, the candidate may be a child that outlives its container."""
    for pod in process.world.pods.values():
        if pod.leak and pod.process and pod.process.alive:
            pod.end_container("Error", 1)


def sidecar_dies(process, _):
    """A sidecar dies, and its termination message quotes the Lease, which it was reading."""
    record = process.world.store.record
    process.pod.end_sidecar(repr(record and record.process_note))


def node_given_up(process, _):
    if _runs_in_its_pod(process):
        process.pod.fail()


def forced_deletion(process, seconds):
    """The pod is replaced while its process lives on, and nobody ever reports its death."""
    if _runs_in_its_pod(process):
        process.pod.delete_by_force()
        refill, process.on_exit = process.on_exit, lambda: None
        refill()
        process.world.disturb(seconds)
        process.world.after(seconds, process.exit)


def stalled_kubelet(process, seconds):
    process.pod.stalled_until = process.world.now + seconds


def old_report_again(process, _):
    if reports := process.pod.reports:
        process.pod.tell(process.world.random.choice(reports))


def kills_in_a_row(process, seconds):
    """The next holders die too, each within moments of its first write."""
    world = process.world

    def kill_holder(left):
        true_term = world.store.head.true_term
        if true_term and true_term.owner.alive:
            true_term.owner.exit()
        if left:
            world.after(0.6 * world.random.random(), kill_holder, left - 1)

    world.disturb(0.6 * 6)
    kill_holder(6)


def old_term_put_back(process, _, owner=None):
    """As `kubectl apply` of a Lease that was exported while `owner`, or anyone, held it."""
    store = process.world.store
    earlier = [
        commit for commit in store.log if commit.true_term not in (None, store.head.true_term)
    ]
    earlier = [commit.record for commit in earlier if owner in (None, commit.true_term.owner)]
    if earlier and store.record:
        old = process.world.random.choice([earlier[-1], process.world.random.choice(earlier)])
        store.put_back(old)


NO_PROOFS = [
    lost_container,
    lost_shim,
    first_process_dies,
    sidecar_dies,
    node_given_up,
    forced_deletion,
]
BAD_TIMING = [stalled_kubelet, old_report_again]
