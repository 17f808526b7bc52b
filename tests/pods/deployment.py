"""A Deployment of three replicas on the node."""

from tests.pods.pod import TIMEOUT
from tests.support.waiting import wait_until


class Deployment:
    """The only one in its namespace. `pods` has, by name, every pod that `settle` has seen."""

    def __init__(self, node, namespace, name):
        self._node, self._namespace = node, namespace
        self._path = f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}"
        self.pods = {}

    def kubectl(self, *args, stdin=None):
        return self._node.cluster.kubectl("--namespace", self._namespace, *args, stdin=stdin)

    def settle(self):
        """Wait until three pods of the latest template are ready, and no other is left."""

        def settled():
            pods = self._node.pods(self._namespace)
            self.pods |= {pod.name: pod for pod in pods}
            deployment = self._node.cluster.get(self._path)
            status = deployment["status"]
            counts = {len(pods), status.get("updatedReplicas"), status.get("readyReplicas")}
            current = status.get("observedGeneration") == deployment["metadata"]["generation"]
            return current and counts == {3}

        wait_until(settled, 3 * TIMEOUT)
