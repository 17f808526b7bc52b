"""Pods that exist on the API server only, with no kubelet behind them."""

from tests.support.waiting import eventually

LABEL_RULE = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "patch"]}


class Pods:
    """The pods `app=web` of one namespace."""

    def __init__(self, cluster, namespace):
        self._cluster, self.path = cluster, f"/api/v1/namespaces/{namespace}/pods"

    def create(self, name, labels=(), **metadata):
        metadata = {"name": name, "labels": {"app": "web", **dict(labels)}, **metadata}
        # A pod on a node stays terminating until its kubelet says that it has ended.
        spec = {"nodeName": "node", "containers": [{"name": "app", "image": "app"}]}
        return self._cluster.request("POST", self.path, {"metadata": metadata, "spec": spec})

    def delete(self, name, *, force=False):
        self.request("DELETE", name, {"gracePeriodSeconds": 0} if force else None)

    def request(self, method, name, body=None):
        return self._cluster.request(method, f"{self.path}/{name}", body)

    def label(self, name, value):
        self.request("PATCH", name, {"metadata": {"labels": {"leader": value}}})

    def version(self, name):
        return int(self.request("GET", name)["metadata"]["resourceVersion"])

    def labelled(self):
        found = self._cluster.get(f"{self.path}?labelSelector=leader%3Dtrue")
        return {pod["metadata"]["name"] for pod in found["items"]}

    async def settle_on(self, *names):
        await eventually(lambda: self.labelled() == set(names))
