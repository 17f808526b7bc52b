"""The settings with which containerd and a kubelet run in a user namespace, with no cgroups."""

import json
import shutil

from tests.pods import image
from tests.support.certificates import SERVICE_ADDRESS

_CONTAINERD = """
version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_apparmor = true
disable_cgroup = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{folder}/bin", conf_dir = "{folder}/cni" }}
"""

_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"},
}

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True, "KubeletCrashLoopBackOffMax": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "failCgroupV1": False,
    "resolvConf": "",
    "enableServer": False,
    # The machine's full disk or memory must evict no pod, and remove no image.
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    # Else a container that is killed again and again waits minutes for its restart, not seconds.
    "crashLoopBackOff": {"maxContainerRestartPeriod": "3s"},
}


def write(folder, cluster):
    """Write the files that boot.sh reads."""
    (folder / "resolv.conf").touch()
    (folder / "containerd.toml").write_text(_CONTAINERD.format(image=image.NAME, folder=folder))
    (folder / "cni").mkdir()
    (folder / "cni" / "pods.conf").write_text(json.dumps(_NETWORK))
    (folder / "kubelet.yaml").write_text(json.dumps(_KUBELET))
    _write_kubeconfig(folder, cluster)


def _write_kubeconfig(folder, cluster):
    # The node's root cannot read the cluster's folder, so it gets copies.
    files = cluster.client_certificate("kubelet", ["system:masters"])
    user = {
        "client-certificate": shutil.copy(files.cert_file, folder),
        "client-key": shutil.copy(files.key_file, folder),
    }
    path = cluster.kubeconfig(folder / "kubeconfig", user=user)
    config = json.loads(path.read_text())
    config["clusters"][0]["cluster"] = {
        "server": f"https://{SERVICE_ADDRESS}",
        "certificate-authority": shutil.copy(cluster.ca_file, folder),
    }
    path.write_text(json.dumps(config))
