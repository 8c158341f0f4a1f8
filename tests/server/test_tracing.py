"""Request ids, and the spans that reach a collector of the test's own."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.server.serving import create, run, serving

TRACE, PARENT = "12" * 16, "34" * 8
PRIVATE = "private-words"


@contextmanager
def collecting():
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as listener:
        threading.Thread(target=listener.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", bodies
        finally:
            listener.shutdown()


def spans_in(bodies):
    resources = [each for body in bodies for each in ExportTraceServiceRequest.FromString(body).resource_spans]
    return {span.name: span for resource in resources for scope in resource.scope_spans for span in scope.spans}


def test_a_request_has_one_id_in_its_answer_its_log_and_its_span_and_no_content(tmp_path):
    with collecting() as (endpoint, bodies):
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1"}
        options = ("--allow-uncontained", "--policy=trusted")
        with serving(tmp_path, *options, prepare=lambda server: server.environment.update(variables)) as server:
            token = server.token("acme")
            with server.client(token=token) as client, server.client() as nobody:
                path = create(client, env={"A": PRIVATE}, metadata={PRIVATE: PRIVATE})
                run(client, path, f"echo {PRIVATE}")
                call = {"name": "bash", "arguments": {"command": f"echo {PRIVATE}"}}
                client.post(f"{path}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
                headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": f"a={PRIVATE}"}
                missing = client.get(f"{path}/files/{PRIVATE}?q={PRIVATE}", headers=headers)

                def answer_to(given):
                    return nobody.get("/v1/policies", headers={"X-Request-Id": given}).headers["x-request-id"]

                assert answer_to("from-the-proxy") == "from-the-proxy"
                assert "<" not in answer_to("<b>not an id</b>")

    request = missing.headers["x-request-id"]
    (line,) = [each for each in server.events("request") if each["request"] == request]
    assert (line["trace"], line["status"], line["reason"]) == (TRACE, 404, "not_found")
    spans = spans_in(bodies)
    assert spans.keys() == {"create_sandbox", "run_command", "speak_mcp", line["route"], "none"}
    span = spans[line["route"]]
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert {each.key: each.value.string_value or each.value.int_value for each in span.attributes} == {
        "sandbox.request_id": request,
        "sandbox.tenant": "acme",
        "sandbox.id": path[-24:],
        "http.response.status_code": 404,
        "error.type": "not_found",
    }
    sent = b"".join(bodies) + server.log.read_bytes()
    assert (PRIVATE.encode() in sent, token[-64:].encode() in sent) == (False, False)
