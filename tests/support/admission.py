"""Admission control for the Leases of one namespace. Each is in force once its block begins."""

import base64
import json
import socket
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from tests.support import binaries
from tests.support.cluster import ApiError
from tests.support.ports import HOST
from tests.support.waiting import wait_until

_API = "/apis/admissionregistration.k8s.io"


def _match(namespace):
    rule = {
        "apiGroups": ["coordination.k8s.io"],
        "apiVersions": ["v1"],
        "resources": ["leases"],
        "operations": ["CREATE", "UPDATE"],
    }
    return [rule], {"matchLabels": {"kubernetes.io/metadata.name": namespace}}


def _probe(cluster, namespace, **metadata):
    """What the server would store of a new Lease."""
    path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases?dryRun=All"
    return cluster.request("POST", path, {"metadata": {"name": "probe", **metadata}})


def _complaint(cluster, namespace, **metadata):
    """What the server has against a new Lease, if anything."""
    try:
        _probe(cluster, namespace, **metadata)
    except ApiError as error:
        return str(error)
    return ""


@contextmanager
def _installed(cluster, resource, name, **fields):
    is_beta = "admissionpolic" in resource and binaries.kubernetes_version() < (1, 30)
    path = f"{_API}/{'v1beta1' if is_beta else 'v1'}/{resource}"
    cluster.request("POST", path, {"metadata": {"name": name}, **fields})
    try:
        yield
    finally:
        cluster.request("DELETE", f"{path}/{name}")


def _webhook(cluster, namespace, name, client, kind="validating", **fields):
    rules, selector = _match(namespace)
    webhook = {
        "name": f"{name}.aioleader.test",
        "clientConfig": client,
        "rules": rules,
        "namespaceSelector": selector,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        **fields,
    }
    return _installed(cluster, f"{kind}webhookconfigurations", namespace, webhooks=[webhook])


def denying_policy(cluster, namespace, reason="Forbidden", message="Leases are frozen"):
    """A ValidatingAdmissionPolicy, named as the namespace is, that denies every write."""
    return _policy(
        cluster, namespace, {"expression": "false", "message": message, "reason": reason}
    )


def annotation_policy(cluster, namespace, name, word, message):
    """One that denies `word` in the annotation `name`. `message` is CEL, and may use `value`."""
    value = f"object.metadata.?annotations[?'{name}'].orValue('')"
    validation = {
        "expression": f"!{value}.contains('{word}')",
        "messageExpression": message.replace("value", value),
    }
    return _policy(cluster, namespace, validation, annotations={name: word})


def label_policy(cluster, namespace, key, value):
    """One that denies each write of a Lease that lacks this label."""
    expression = f"object.metadata.?labels[?'{key}'].orValue('') == '{value}'"
    return _policy(cluster, namespace, {"expression": expression, "message": f"needs {key}"})


@contextmanager
def _policy(cluster, namespace, validation, **denied_metadata):
    def in_force():
        return "ValidatingAdmissionPolicy" in _complaint(cluster, namespace, **denied_metadata)

    rules, selector = _match(namespace)
    policy = {
        "matchConstraints": {"resourceRules": rules, "namespaceSelector": selector},
        "validations": [validation],
    }
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    with (
        _installed(cluster, "validatingadmissionpolicies", namespace, spec=policy),
        _installed(cluster, "validatingadmissionpolicybindings", namespace, spec=binding),
    ):
        wait_until(in_force)
        yield


@contextmanager
def dead_webhook(cluster, namespace, failure_policy):
    """A webhook that never answers, which the server gives up on after a second."""

    def in_force():
        began = time.monotonic()
        _complaint(cluster, namespace)
        return time.monotonic() - began >= 1 and listener.accept()[0].close() is None

    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(60)
        client = {"url": f"https://{HOST}:{listener.getsockname()[1]}"}
        with _webhook(
            cluster, namespace, "dead", client, timeoutSeconds=1, failurePolicy=failure_policy
        ):
            wait_until(in_force)
            yield


@contextmanager
def denying_webhook(cluster, namespace, status):
    """A webhook that denies every write with the HTTP `status`, saying "Leases are frozen"."""
    response = {"allowed": False, "status": {"code": status, "message": "Leases are frozen"}}
    with _answering(response) as client, _webhook(cluster, namespace, "denying", client):
        wait_until(lambda: "Leases are frozen" in _complaint(cluster, namespace))
        yield


@contextmanager
def replacing_webhook(cluster, namespace):
    """A mutating webhook that replaces a Lease's annotations, where it meant to add one.

    Kyverno applies a policy's JSON patch through such a webhook.
    """
    patch = [{"op": "add", "path": "/metadata/annotations", "value": {"team": "shop"}}]
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    with (
        _answering({"allowed": True, "patchType": "JSONPatch", "patch": encoded}) as client,
        _webhook(cluster, namespace, "replacing", client, "mutating"),
    ):
        wait_until(lambda: "annotations" in _probe(cluster, namespace)["metadata"])
        yield


@contextmanager
def _answering(response):
    """Serves `response` to each admission review, and gives the webhook's `clientConfig`."""

    class Answer(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            review["response"] = {"uid": review.pop("request")["uid"], **response}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(tls)
    with ThreadingHTTPServer((HOST, 0), Answer) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield {
                "url": f"https://{HOST}:{server.server_port}",
                "caBundle": base64.b64encode(authority.cert_pem.bytes()).decode(),
            }
        finally:
            server.shutdown()


@contextmanager
def full_quota(cluster, namespace):
    """A ResourceQuota, named `full`, that allows no Lease."""
    path = f"/api/v1/namespaces/{namespace}/resourcequotas"
    none = {"count/leases.coordination.k8s.io": "0"}
    cluster.request("POST", path, {"metadata": {"name": "full"}, "spec": {"hard": none}})
    # No controller runs to fill in the status, which is what admission reads.
    cluster.request("PATCH", f"{path}/full/status", {"status": {"hard": none, "used": none}})
    wait_until(lambda: "exceeded quota" in _complaint(cluster, namespace))
    yield
