#!/usr/bin/env python3
"""Runs inside a sandbox: the routes of E2B's code interpreter, with a Jupyter kernel for each context."""

import json
import os
import queue
import re
import select
import site
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from jupyter_client import KernelManager

PORT, MAX_CONTEXTS = 49999, 16
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
SET = "(lambda os: [os.environ.pop(k, 0) if v is None else os.environ.update({k: v}) for k, v in %r.items()])"


class Refused(Exception):
    pass


class Context:
    def __init__(self, cwd):
        self.info = {"id": str(uuid.uuid4()), "language": "python", "cwd": cwd}
        self.lock = threading.Lock()
        self.start()

    def start(self):
        self.kernel = KernelManager(transport="ipc", connection_file=f"{tempfile.mkdtemp()}/kernel.json")
        self.kernel.start_kernel(cwd=self.info["cwd"])
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        # Python leaves it off the path if it does not exist yet, and `pip install` may make it later.
        self.quietly(f"__import__('sys').path.insert(1, {site.getusersitepackages()!r})")

    def stop(self):
        self.client.stop_channels()
        self.kernel.shutdown_kernel(now=True)

    def restart(self):
        self.stop()
        self.start()

    def quietly(self, code):
        self.client.execute(code, silent=True, stop_on_error=False)

    def execute(self, code, variables, has_left):
        self.quietly("__import__('importlib').invalidate_caches();" + SET % variables + "(__import__('os'))")
        cell = code if self.info["language"] == "python" else f"%%bash\n{code}"
        sent, patience = self.client.execute(cell, allow_stdin=False, stop_on_error=False), 25
        self.quietly(SET % {name: os.environ.get(name) for name in variables} + "(__import__('os'))")
        while True:
            if has_left():  # as the SDKs do at a timeout
                self.kernel.interrupt_kernel()
                patience -= 1
            try:
                message = self.client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                if self.kernel.is_alive() and patience > 0:
                    continue
                self.restart()
                value = "The kernel ended, perhaps for lack of memory. A fresh one has taken its place."
                yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}
                return
            if message["parent_header"].get("msg_id") == sent:
                if message["content"].get("execution_state") == "idle":
                    return
                yield from translated(message["msg_type"], message["content"])


def translated(kind, content):
    if kind == "stream":
        yield {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    elif kind == "execute_input":
        yield {"type": "number_of_executions", "execution_count": content["execution_count"]}
    elif kind == "error":
        traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
        yield {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": traceback}
    elif kind in ("execute_result", "display_data"):
        known = {FORMATS[name]: value for name, value in content["data"].items() if name in FORMATS}
        extra = {name: value for name, value in content["data"].items() if name not in FORMATS}
        if kind == "execute_result" and re.fullmatch(r"(?s)(['\"]).*\1", known.get("text", "")):
            known["text"] = known["text"][1:-1]  # the SDKs' users expect a string without its quotes
        yield {"type": "result", **known, "extra": extra, "is_main_result": kind == "execute_result"}


contexts, defaults, making = {}, {}, threading.RLock()


def new_context(language, cwd):
    language = (language or "python").lower()
    if language not in ("python", "bash"):
        raise Refused(400, f"The language {language!r} is not supported. This image has python and bash.")
    if not os.path.isdir(cwd := os.path.abspath(cwd or ".")):
        raise Refused(400, f"{cwd} is no directory. Make it first.")
    with making:
        if len(contexts) >= MAX_CONTEXTS:
            raise Refused(429, f"{MAX_CONTEXTS} contexts exist. Remove one first.")
        context = Context(cwd)
        context.info["language"] = language
        contexts[context.info["id"]] = context
    return context


def find(id, language=None):
    with making:
        if id is None and defaults.get(language := (language or "python").lower()) not in contexts:
            defaults[language] = new_context(language, None).info["id"]
        if (context := contexts.get(id or defaults[language])) is None:
            raise Refused(404, f"The context {id} does not exist.")
        return context


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if value is not None:
            self.wfile.write(json.dumps(value).encode())

    def route(self):
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            match [self.command, *self.path.partition("?")[0].split("/")[1:]]:
                case ["POST", "execute"]:
                    self.execute(find(body.get("context_id"), body.get("language")), body)
                case ["POST", "contexts"]:
                    self.answer(200, new_context(body.get("language"), body.get("cwd")).info)
                case ["GET", "contexts"]:
                    self.answer(200, [each.info for each in list(contexts.values())])
                case ["POST", "contexts", id, "restart"]:
                    with find(id).lock:
                        self.answer(200, find(id).restart())
                case ["DELETE", "contexts", id]:
                    with find(id).lock:
                        self.answer(200, contexts.pop(id).stop())
                case _:
                    raise Refused(404, "There is no such route.")
        except Refused as refusal:
            self.answer(*refusal.args)
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            self.answer(400, f"The request is malformed: {error!r}")

    def execute(self, context, body):
        code, variables = str(body["code"]), dict(body.get("env_vars") or {})
        with context.lock:
            self.answer(200, None)
            for event in context.execute(code, variables, lambda: select.select([self.connection], [], [], 0)[0]):
                with suppress(OSError):
                    self.wfile.write(json.dumps(event).encode() + b"\n")

    do_GET = do_POST = do_DELETE = route


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
