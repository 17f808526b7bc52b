"""The OpenTelemetry and Sentry recipes, each with its real SDK and a collector on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.ports import HOST

PROGRAM = """
import asyncio, sys
from datetime import datetime
from importlib import import_module

import looptime
from aioleader.testing import FakeCluster
from opentelemetry import trace

election, tracer = import_module(sys.argv[1]).election, trace.get_tracer("test")

@election.schedule("30 2 * * *", tz="Europe/Berlin", timeout=10, retry_delay=1)
async def invoice(run):
    with tracer.start_as_current_span("query"):
        if run.attempt == 1 and not run.triggered:
            raise KeyError
    await asyncio.sleep(60 if run.attempt == 2 else 0)

async def main():
    cluster = FakeCluster()
    cluster.set_time(datetime.fromisoformat("2027-01-01T02:29:50+01:00"))
    with cluster.as_default(), tracer.start_as_current_span("start-up"):
        async with election.running():
            await asyncio.sleep(60)
            await election.schedules["invoice"].trigger()
            await asyncio.sleep(5)

with asyncio.Runner(loop_factory=looptime.new_event_loop) as runner:
    runner.run(main())
"""
"""The slot's first try raises, its second times out and its third succeeds. A trigger follows."""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_packed = self.headers["Content-Encoding"] == "gzip"
        self.server.bodies.append(gzip.decompress(body) if is_packed else body)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def collect(python):
    """`collect(recipe, **env)` runs the program, and returns the bodies that it has posted."""

    def collect(recipe, **env):
        env = {name: value.format(f"{HOST}:{server.server_port}") for name, value in env.items()}
        assert python("-c", PROGRAM, recipe, no_proxy="*", **env).wait(90) == 0
        return server.bodies

    with HTTPServer((HOST, 0), Collector) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield collect
        server.shutdown()


def test_each_try_gets_an_opentelemetry_span_in_a_trace_of_its_own(collect):
    endpoints = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://{}",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://{}/v1/traces",
    }
    spans = [
        span
        for body in collect("traced", **endpoints)
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    tries = [span for span in spans if span.name == "invoice"]
    shown = [{each.key: each.value for each in span.attributes} for span in tries]
    assert [each["attempt"].int_value for each in shown] == [1, 2, 3, 1]
    assert [each["triggered"].bool_value for each in shown] == [False, False, False, True]
    assert shown[0]["due"].string_value == "2027-01-01T02:30:00+01:00"
    errors = [
        span.status.message.partition(":")[0]
        for span in tries
        if span.status.code == Status.STATUS_CODE_ERROR
    ]
    assert errors == ["KeyError", "TimeoutError"]
    assert not any(span.parent_span_id for span in tries)
    parents = [span.parent_span_id for span in spans if span.name == "query"]
    assert parents == [span.span_id for span in tries]


def test_each_try_of_a_slot_checks_in_with_sentry(collect):
    items = [
        json.loads(line)
        for body in collect("monitored", SENTRY_DSN="http://public@{}/1")
        for line in body.splitlines()
    ]
    check_ins = [item for item in items if "check_in_id" in item]
    assert [each["status"] for each in check_ins[1::2]] == ["error", "error", "ok"]
    assert [each["status"] for each in check_ins[::2]] == ["in_progress"] * 3
    assert len({each["check_in_id"] for each in check_ins}) == 3
    assert {each["monitor_slug"] for each in check_ins} == {"invoice"}
    assert check_ins[0]["monitor_config"]["schedule"]["value"] == "30 2 * * *"
