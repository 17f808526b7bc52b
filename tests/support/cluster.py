"""A real etcd and kube-apiserver on loopback."""

import collections
import contextlib
import http.client
import json
import secrets
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import audit, binaries
from tests.support.certificates import Authority
from tests.support.ports import HOST, free_port
from tests.support.processes import Process
from tests.support.waiting import wait_until

ADMIN = "admin"
MERGE_PATCH = "application/merge-patch+json"

# Patterns for the log of `Cluster.scheduler`.
SCHEDULER_CAMPAIGNS = r"(?i)attempting to acquire leader lease"
SCHEDULER_LEADS = r"(?i)successfully acquired lease"
SCHEDULER_LOST = r"(?i)leaderelection lost"

_HARNESS = "harness"  # Makes this module's own requests, which the audit log leaves out.
_MASTERS = "system:masters"
_RBAC = "rbac.authorization.k8s.io"
# Before Kubernetes 1.30, admission policies are off by default.
_BETA_POLICIES = (
    "--feature-gates=ValidatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
_START_TIMEOUT = 120
_START_ATTEMPTS = 5
_KEEP_IDLE = 30  # The API server closes an idle connection after 90 s.


class ApiError(Exception):
    """The API server answered with an error status."""

    def __init__(self, request, status, body):
        super().__init__(f"{request}: {status} {body}")
        self.status = status
        self.body = body


class Cluster:
    """A control plane with RBAC and credentials of its own, up for the length of a `with` block.

    With `mount_tokens`, a pod needs its ServiceAccount to exist, and gets a volume with its token.

    Attributes:
        port: Where the API server listens, across restarts too.
        ca_file: The CA of the server's certificate and of client certificates.
        admin_token: The token of the user "admin", who may do anything.
        etcd, apiserver: Each one's `Process`.
    """

    def __init__(self, *, mount_tokens=False):
        self._mount_tokens = mount_tokens
        self._idle = collections.deque()  # Connections, each with the time of its last reply.

    def __enter__(self):
        with contextlib.ExitStack() as self._cleanup:
            directory = tempfile.TemporaryDirectory(prefix="aioleader-cluster-")
            self._directory = Path(self._cleanup.enter_context(directory))
            self._cleanup.callback(self._close_idle)
            self._write_configuration()
            _retry_port_race(self._start_etcd)
            _retry_port_race(self._start_apiserver_on_new_port)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    @property
    def url(self):
        return f"https://{HOST}:{self.port}"

    def access(self):
        """Return the arguments with which another process makes a `JoinedCluster`."""
        tokens = {"admin_token": self.admin_token, "harness_token": self._harness_token}
        return {"directory": str(self._directory), "port": self.port, **tokens}

    # Requests

    def request(self, method, path, body=None, *, token=None, content_type=None):
        """Return the decoded reply, or raise `ApiError`. With no token, anything is allowed."""
        default_type = MERGE_PATCH if method == "PATCH" else "application/json"
        headers = {
            "Authorization": f"Bearer {self._harness_token if token is None else token}",
            "Content-Type": content_type or default_type,
        }
        if isinstance(body, dict | list):
            body = json.dumps(body)
        with self._connection() as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            content = reply.read().decode()
        if reply.headers.get_content_type() == "application/json":
            content = json.loads(content)
        if reply.status >= 400:
            raise ApiError(f"{method} {path}", reply.status, content)
        return content

    def get(self, path):
        """Return the object at `path`, or None if there is none."""
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def namespace(self):
        """Create a namespace and return its name."""
        name = f"test-{secrets.token_hex(5)}"
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def lease(self, namespace, name):
        """Return the Lease, or None if there is none."""
        return self.get(f"{_leases(namespace)}/{name}")

    def holder(self, namespace, name):
        """Return the holder of the Lease, or None if it is free or absent."""
        lease = self.lease(namespace, name) or {"spec": {}}
        return lease["spec"].get("holderIdentity") or None

    def create_lease(self, namespace, name, spec=None, **metadata):
        body = {"metadata": {"name": name, **metadata}, "spec": spec or {}}
        return self.request("POST", _leases(namespace), body)

    def patch_lease(self, namespace, name, patch):
        """Apply a merge patch, such as `{"spec": {"holderIdentity": ""}}`."""
        return self.request("PATCH", f"{_leases(namespace)}/{name}", patch)

    def delete_lease(self, namespace, name):
        self.request("DELETE", f"{_leases(namespace)}/{name}")

    def requests(self, user=None, *, since=0.0, **fields):
        """Return the logged requests that match in the given fields of `audit.Request`.

        `since` is a `time.time()`. A watch appears when it starts, any other request a moment
        after its reply. Requests that this class makes with no `token` are left out.
        """
        if user is not None:
            fields["user"] = user
        return [
            request
            for request in self._audit.read(containing=user or fields.get("namespace") or "")
            if request.time >= since
            and all(getattr(request, field) == value for field, value in fields.items())
        ]

    # Credentials

    def service_account(self, namespace, name, rules=None):
        """Create a ServiceAccount with a Role of `rules` (None: no rights) and return a token."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.request("POST", path, {"metadata": {"name": name}})
        if rules:
            self.grant(account_user(namespace, name), rules, namespace)
        return self.token(namespace, name)

    def token(self, namespace, name):
        """Return a new token of an existing ServiceAccount."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        return self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def grant(self, user, rules, namespace=None):
        """Give `user` the rules in a namespace, else cluster-wide, and wait until they apply."""
        kind = "Role" if namespace else "ClusterRole"
        scope = f"/apis/{_RBAC}/v1" + (f"/namespaces/{namespace}" if namespace else "")
        metadata = {"name": f"grant-{secrets.token_hex(5)}"}
        binding = {
            "metadata": metadata,
            "roleRef": {"apiGroup": _RBAC, "kind": kind, **metadata},
            "subjects": [{"apiGroup": _RBAC, "kind": "User", "name": user}],
        }
        self.request("POST", f"{scope}/{kind.lower()}s", {"metadata": metadata, "rules": rules})
        self.request("POST", f"{scope}/{kind.lower()}bindings", binding)
        self.wait_for_rights(user, rules, namespace)

    def wait_for_rights(self, user, rules, namespace=None):
        """Wait until the authorizer, which reads Roles from a cache, lets `user` use the rules."""
        actions = [action for rule in rules for action in _actions(rule, namespace)]
        wait_until(lambda: all(self._allows(user, action) for action in actions))

    def client_certificate(self, user, groups=(), *, lifetime=86400):
        """Return a `ClientCertificate` that the server accepts for `lifetime` seconds."""
        return self._authority.client_certificate(user, groups, lifetime)

    def kubeconfig(self, path, *, namespace=None, token=None, port=None, user=None):
        """Write a kubeconfig, as JSON, and return its path.

        The credential is `user` (a kubeconfig's whole user entry), else `token`, else the
        admin's token. `port` is that of a proxy to go through.
        """
        server = {
            "server": f"https://{HOST}:{port or self.port}",
            "certificate-authority": str(self.ca_file),
        }
        context = {"cluster": "test", "user": "test"}
        if namespace:
            context["namespace"] = namespace
        if user is None:
            user = {"token": self.admin_token if token is None else token}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "contexts": [{"name": "test", "context": context}],
            "users": [{"name": "test", "user": user}],
        }
        Path(path).write_text(json.dumps(config, indent=2))
        return Path(path)

    # Other programs

    def kubectl(self, *args, stdin=None):
        """Run kubectl with every right and return its output. Fail if it does."""
        command = [binaries.find("kubectl"), *self._kubectl_options(), *args]
        result = subprocess.run(
            command, input=stdin or "", capture_output=True, text=True, timeout=60
        )
        if result.returncode:
            raise AssertionError(f"kubectl {args} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def watch(self, path, version=None):
        """Watch a collection from now on, or from a resourceVersion.

        Return a `Process` to close, which prints each event as a line of JSON.
        """
        version = version or self.get(path)["metadata"]["resourceVersion"]
        url = f"{path}?watch=true&resourceVersion={version}"
        return self._spawn("kubectl", *self._kubectl_options(), "get", "--raw", url)

    def scheduler(
        self, namespace, name, duration=15, deadline=10, retry=2, *, user="client-go", port=None
    ):
        """Start kube-scheduler as a client-go candidate, and return its `Process` to close.

        Timings are in seconds. `user` is its name in the audit log; `port` is a proxy's.
        """
        kubeconfig = self._master_kubeconfig(user, port)
        configuration = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(kubeconfig)},
            # Under its default name it would edit the pods of tests that run at the same time.
            "profiles": [{"schedulerName": "schedules-nothing"}],
        }
        path = kubeconfig.with_suffix(".scheduler")
        path.write_text(json.dumps(configuration))
        return self._spawn(
            "kube-scheduler",
            f"--config={path}",
            "--secure-port=0",
            "--leader-elect=true",
            f"--leader-elect-resource-namespace={namespace}",
            f"--leader-elect-resource-name={name}",
            f"--leader-elect-lease-duration={duration}s",
            f"--leader-elect-renew-deadline={deadline}s",
            f"--leader-elect-retry-period={retry}s",
        )

    def node_controller(self, grace=4):
        """Start the node lifecycle controller and the garbage collector; return their `Process`.

        A Node that is silent for `grace` seconds becomes Unknown. They act on the whole cluster.
        """
        return self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self._master_kubeconfig(_HARNESS)}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=node-lifecycle-controller,garbage-collector-controller",
            "--node-monitor-period=500ms",
            f"--node-monitor-grace-period={grace}s",
            f"--node-startup-grace-period={grace}s",
        )

    def start_pod_controllers(self):
        """Start what turns a Deployment into pods that are bound to a node."""
        names = ["deployment", "replicaset", "garbage-collector", "node-lifecycle"]
        names += ["serviceaccount", "root-ca-certificate-publisher"]
        options = [f"--kubeconfig={self._master_kubeconfig(_HARNESS)}", "--secure-port=0"]
        self._spawn("kube-scheduler", *options, "--leader-elect=false")
        self._spawn(
            "kube-controller-manager",
            *options,
            "--leader-elect=false",
            f"--controllers={','.join(f'{name}-controller' for name in names)}",
            f"--root-ca-file={self.ca_file}",
        )

    # The servers

    def back_up_etcd(self):
        """Return a copy of etcd's data as it is now."""
        self.etcd.signal(signal.SIGSTOP)
        try:
            return shutil.copytree(self._etcd_data, self._directory / secrets.token_hex(5))
        finally:
            self.etcd.signal(signal.SIGCONT)

    def raise_versions(self, count):
        """Use up `count` resourceVersions. Writing to etcd itself costs least."""
        etcd = http.client.HTTPConnection(self._etcd_url.removeprefix("http://"), timeout=30)
        with contextlib.closing(etcd):
            for _ in range(count):
                etcd.request("POST", "/v3/kv/put", json.dumps({"key": "test"}))  # It is base64.
                reply = etcd.getresponse()
                assert b"revision" in reply.read(), reply.status

    def restore_etcd(self, backup):
        """Restart both servers on a backup. Versions go back to where they were then."""
        self.stop_apiserver()
        self.etcd.close()
        _retry_port_race(lambda: self._start_etcd(backup))
        self.start_apiserver()

    def stop_apiserver(self):
        """Kill the API server. etcd keeps the data."""
        self.apiserver.close()
        self._close_idle()

    def start_apiserver(self):
        """Start the API server on the port that it had, and wait until it is ready."""
        self.apiserver = self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self.port}",
            f"--cert-dir={self._directory}",
            f"--tls-cert-file={self._authority.server_file}",
            f"--tls-private-key-file={self._authority.server_file}",
            f"--client-ca-file={self.ca_file}",
            f"--token-auth-file={self._directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={self._authority.token_key_file}",
            f"--service-account-signing-key-file={self._authority.token_key_file}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            f"--{'enable' if self._mount_tokens else 'disable'}-admission-plugins=ServiceAccount",
            f"--audit-policy-file={self._directory / 'audit-policy.json'}",
            f"--audit-log-path={self._audit.path}",
            "--audit-log-maxsize=100000",  # Megabytes: the log must never rotate.
            *(_BETA_POLICIES if binaries.kubernetes_version() < (1, 30) else ()),
        )
        wait_until(self._is_ready, _START_TIMEOUT)

    @contextlib.contextmanager
    def _connection(self):
        """Lend a connection to one thread. Tests poll, and a handshake costs several requests."""
        try:
            connection, last_reply = self._idle.pop()
            if time.monotonic() - last_reply > _KEEP_IDLE:
                connection.close()  # It opens again by itself.
        except IndexError:
            connection = http.client.HTTPSConnection(HOST, self.port, timeout=30, context=self._tls)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append((connection, time.monotonic()))

    def _close_idle(self):
        while self._idle:
            self._idle.pop()[0].close()

    def _open_directory(self):
        self._authority = Authority(self._directory)
        self.ca_file = self._authority.ca_file
        self._tls = ssl.create_default_context(cafile=self.ca_file)
        self._audit = audit.AuditLog(self._directory / "audit.log")

    def _write_configuration(self):
        self._open_directory()
        self.admin_token = secrets.token_hex(16)
        self._harness_token = secrets.token_hex(16)
        tokens = {ADMIN: self.admin_token, _HARNESS: self._harness_token}
        rows = (f"{token},{user},{user},{_MASTERS}\n" for user, token in tokens.items())
        (self._directory / "tokens.csv").write_text("".join(rows))
        (self._directory / "audit-policy.json").write_text(json.dumps(audit.policy([_HARNESS])))

    def _start_etcd(self, data=None):
        self._etcd_data = data or tempfile.mkdtemp(dir=self._directory)
        self._etcd_url = f"http://{HOST}:{free_port()}"
        peer_url = f"http://{HOST}:{free_port()}"
        self.etcd = self._spawn(
            "etcd",
            f"--data-dir={self._etcd_data}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        )
        self.etcd.wait_for("ready to serve client requests", _START_TIMEOUT)

    def _start_apiserver_on_new_port(self):
        self.port = free_port()
        self.start_apiserver()

    def _is_ready(self):
        if self.apiserver.returncode is not None:
            self.apiserver.wait()
            raise AssertionError(f"The API server ended.\n{self.apiserver.describe()}")
        paths = ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-node-lease"]
        try:
            return all(self.request("GET", path) for path in paths)
        except (OSError, http.client.HTTPException, ApiError):
            return False

    def _spawn(self, program, *args):
        process = Process([binaries.find(program), *args])
        self._cleanup.callback(process.close)
        return process

    def _kubectl_options(self):
        cache = self._directory / "kubectl"
        return [f"--kubeconfig={self._master_kubeconfig(_HARNESS)}", f"--cache-dir={cache}"]

    def _master_kubeconfig(self, user, port=None):
        files = self.client_certificate(user, [_MASTERS])
        entry = {"client-certificate": str(files.cert_file), "client-key": str(files.key_file)}
        return self.kubeconfig(files.cert_file.with_suffix(".json"), user=entry, port=port)

    def _allows(self, user, action):
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        review = self.request("POST", path, {"spec": {"user": user, "resourceAttributes": action}})
        return review["status"]["allowed"]


class JoinedCluster(Cluster):
    """A `Cluster` that another process runs. Its servers cannot be stopped from here."""

    def __init__(self, directory, port, admin_token, harness_token):
        super().__init__()
        self._directory, self.port = Path(directory), port
        self.admin_token, self._harness_token = admin_token, harness_token

    def __enter__(self):
        self._open_directory()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._close_idle)
        return self


def account_user(namespace, name):
    """Return the name that RBAC and the audit log give a ServiceAccount."""
    return f"system:serviceaccount:{namespace}:{name}"


def lease_rule(*verbs, names=()):
    """Return an RBAC rule on Leases, limited to `names` if any are given."""
    return {
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "verbs": list(verbs),
        "resourceNames": list(names),
    }


def _leases(namespace):
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def _actions(rule, namespace):
    resource, _, subresource = rule["resources"][0].partition("/")
    target = {
        "namespace": namespace,
        "group": rule["apiGroups"][0],
        "resource": resource,
        "subresource": subresource,
        "name": next(iter(rule.get("resourceNames", ())), None),
    }
    return [{**target, "verb": verb} for verb in rule["verbs"]]


def _retry_port_race(start):
    """Call `start` again if another process took its port between the choice and the bind."""
    for _ in range(_START_ATTEMPTS - 1):
        try:
            return start()
        except AssertionError as error:
            if "address already in use" not in str(error):
                raise
    return start()
