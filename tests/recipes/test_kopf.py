"""A kopf operator, on a real API server."""

import json
import signal

from tests.support.waiting import wait_until

TERM, RESIGN = "aioleader/term", "aioleader/resign"

# The recipe, with a way to make its start fail.
FAILING = """
import runpy, kopf

@kopf.on.startup()
def fail(**_):
    raise kopf.PermanentError("no database")

runpy.run_path("controller.py", run_name="__main__")
"""


def test_one_kopf_operator_is_active_and_hands_over_when_it_stops_or_fails(
    python, cluster, namespace, kubeconfig
):
    def start(*arguments):
        return python(*arguments, KUBECONFIG=kubeconfig, AIOLEADER_BACKEND="kubernetes")

    def greet(name, operator):
        path = f"/api/v1/namespaces/{namespace}/configmaps"
        cluster.request("POST", path, {"metadata": {"name": name, "labels": {"greet": "yes"}}})
        operator.wait_for(f"^greeting {name}", 60)
        wait_until(lambda: cluster.get(f"{path}/{name}")["metadata"].get("annotations"))

    first = start("controller.py")
    greet("ada", first)
    failing = start("-c", FAILING)
    failing.wait_for("waiting: .* leads", 90)
    greet("bob", first)
    assert not failing.find("no database")

    first.signal(signal.SIGTERM)
    assert first.wait() == 0
    assert failing.wait() == 1
    assert failing.find("no database")
    assert not failing.find("taking over")
    assert cluster.holder(namespace, "controller") is None

    last = start("controller.py")
    greet("eve", last)
    assert last.stdout == "greeting eve\n"

    # Here the operator is cancelled, and in turn cancels whatever the election has begun since.
    held = json.loads(cluster.lease(namespace, "controller")["metadata"]["annotations"][TERM])
    request = {"metadata": {"annotations": {RESIGN: json.dumps({"v": 1, "term": held["term"]})}}}
    cluster.patch_lease(namespace, "controller", request)
    assert last.wait() == 1
    assert last.find("LeadershipLost")
    assert cluster.holder(namespace, "controller") is None
