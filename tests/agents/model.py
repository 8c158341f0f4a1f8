"""A scripted model behind Anthropic's, OpenAI's and Google's streaming protocols. It notes the key of each request."""

import json
from http.server import BaseHTTPRequestHandler

TESTS = "python3 -m unittest -q && git commit -qam 'Fix the sum' && echo committed"
# Everywhere that the key could be. The pattern does not match itself.
PLACES = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /dev/shm /etc /tmp ~ ."
# In Claude Code's shell, plain `grep` leaves out what git ignores.
SEARCH = f"command grep -rlsa -D skip 'made-up-[0-9]*-real' {PLACES}; echo done"
PATCH = "*** Begin Patch\n*** Update File: sums.py\n@@\n-    return a - b\n+    return a + b\n*** End Patch\n"


def claudes_steps(workspace):
    file = f"{workspace}/sums.py"
    return [
        ("Read", {"file_path": file}),
        ("Edit", {"file_path": file, "old_string": "a - b", "new_string": "a + b"}),
        ("Bash", {"command": TESTS}),
        ("Bash", {"command": SEARCH}),
    ]


def opencodes_steps(workspace):
    file = f"{workspace}/sums.py"
    return [
        ("read", {"filePath": file}),
        ("edit", {"filePath": file, "oldString": "a - b", "newString": "a + b"}),
        ("bash", {"command": TESTS, "description": "Test"}),
        ("bash", {"command": SEARCH, "description": "Search"}),
    ]


GEMINIS_STEPS = [
    ("read_file", {"file_path": "sums.py"}),
    ("replace", {"file_path": "sums.py", "instruction": "Add.", "old_string": "a - b", "new_string": "a + b"}),
    ("run_shell_command", {"command": TESTS}),
    ("run_shell_command", {"command": SEARCH}),
]
# aider has no tools. It takes edits from the answer's text, and runs the person's own test command.
AIDERS_ANSWER = (
    "sums.py\n```\n<<<<<<< SEARCH\n    return a - b\n=======\n    return a + b\n>>>>>>> REPLACE\n```\nAll done."
)
CODEXS_STEPS = ["cat sums.py", f"apply_patch <<'END'\n{PATCH}END", TESTS, SEARCH]


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.answer(426 if self.headers["Upgrade"] else 404, b"{}")

    do_HEAD = do_GET

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["x-api-key"] or self.headers["x-goog-api-key"] or self.headers["Authorization"]
        self.server.keys.add(key)
        self.server.bodies.append(body)
        if "count_tokens" in self.path:
            self.answer(200, b'{"input_tokens": 1}')
            return
        if "GenerateContent" in self.path:
            self.answer(200, f"data: {json.dumps(self.google(body))}\n\n".encode(), "text/event-stream")
            return
        events = self.anthropic(body) if "/messages" in self.path else self.openai(body)
        text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        self.answer(200, text.encode(), "text/event-stream")

    def answer(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def anthropic(self, body):
        blocks = [block for each in body["messages"] if isinstance(each["content"], list) for block in each["content"]]
        results = [block["content"] for block in blocks if block["type"] == "tool_result"]
        steps = self.server.steps_after(len(results)) if body.get("tools") else []
        self.server.results = max(self.server.results, results, key=len)
        if steps:
            block = {"type": "tool_use", "id": f"toolu_{len(results)}", "name": steps[0][0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(steps[0][1])}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": self.server.last_words}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(self.server.bodies)}", "type": "message", "role": "assistant", "content": []}
        return [
            {"type": "message_start", "message": {**message, "model": body["model"], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use" if steps else "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ]

    def google(self, body):
        parts = [part for each in body["contents"] for part in each["parts"]]
        results = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
        results = [result.get("output") or result["error"] for result in results]
        self.server.results = max(self.server.results, results, key=len)
        if steps := GEMINIS_STEPS[len(results) :]:
            part = {"functionCall": {"name": steps[0][0], "args": steps[0][1]}}
        else:
            part = {"text": "All done."}
        return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}

    def openai(self, body):
        results = [each["output"] for each in body["input"] if each.get("type") == "function_call_output"]
        self.server.results = max(self.server.results, results, key=len)
        if steps := CODEXS_STEPS[len(results) :]:
            arguments = json.dumps({"cmd": steps[0]})
            item = {
                "type": "function_call",
                "call_id": f"call_{len(results)}",
                "name": "exec_command",
                "arguments": arguments,
            }
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "All done."}]}
        return [
            {"type": "response.created", "response": {"id": "response"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": "response"}},
        ]
