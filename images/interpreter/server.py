#!/usr/bin/env python3
"""Runs inside a sandbox, and answers the routes of E2B's code interpreter.

A context is a language, a directory and a kernel, which starts with the first cell. Each language has a default one.
The answer to a cell is a line of JSON for each event. `kernels.py` runs the cells, and `sandbox_cells` is loaded into
each Python kernel. Nothing here protects the host: it has only the rights of any command.
"""

import json
import os
import select
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from kernels import Event, Kernel, KernelLost, languages

PORT = 49999
MAX_CONTEXTS = 32
SHORT_NAMES = {"js": "javascript", "ts": "typescript"}


class Refused(Exception):
    """Its arguments are a status and a message."""


class Context:
    def __init__(self, language: str, cwd: str, make_kernel: Callable[[str], Kernel]) -> None:
        self.info = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self.lock = threading.Lock()
        self.kernel = make_kernel(cwd)
        self._is_started = False
        self._untold: str | None = None

    def stop(self) -> None:
        if self._is_started:
            self._is_started = False
            self.kernel.stop()

    def execute(self, code: str, variables: dict[str, str], has_left: Callable[[], bool]) -> Iterator[Event]:
        if self._untold:
            yield {"type": "stderr", "text": f"{self._untold}\n", "timestamp": 0}
            self._untold = None
        try:
            if not self._is_started:
                self.kernel.start()
                self._is_started = True
            yield from self.kernel.execute(code, variables, has_left)
        except KernelLost as lost:
            self.stop()
            told = f"{lost} The context's variables are gone."
            if has_left():
                self._untold = told
            yield {"type": "error", "name": "KernelDied", "value": told, "traceback": ""}


class Contexts:
    def __init__(self) -> None:
        self.by_id: dict[str, Context] = {}
        self._defaults: dict[str, str] = {}
        self._lock = threading.RLock()
        for language in ("python", "javascript"):
            self.default(language)

    def add(self, language: str | None, cwd: str | None) -> Context:
        language = full_name(language)
        known = languages()  # A command may have installed a kernel since the last look.
        if language not in known:
            offered = ", ".join(sorted(known))
            raise Refused(400, f"This image has no Jupyter kernel for {language!r}. It has {offered}.")
        cwd = os.path.abspath(cwd or ".")
        if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
            raise Refused(400, f"{cwd} is no directory that this user may enter. Make it first.")
        with self._lock:
            if len(self.by_id) >= MAX_CONTEXTS:
                raise Refused(429, f"{MAX_CONTEXTS} contexts exist. Remove one first.")
            context = Context(language, cwd, known[language])
            self.by_id[context.info["id"]] = context
        return context

    def default(self, language: str | None) -> Context:
        language = full_name(language)
        with self._lock:
            if self._defaults.get(language) not in self.by_id:
                self._defaults[language] = self.add(language, None).info["id"]
            return self.by_id[self._defaults[language]]

    def find(self, id: str) -> Context:
        context = self.by_id.get(id)
        if context is None:
            raise Refused(404, f"The context {id} does not exist.")
        return context


def full_name(language: str | None) -> str:
    name = (language or "python").strip().lower()
    return SHORT_NAMES.get(name, name)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *arguments: object) -> None:
        pass

    def answer(self, status: int, value: object = None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if value is not None:
            self.wfile.write(json.dumps(value).encode())

    def route(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            match [self.command, *self.path.partition("?")[0].split("/")[1:]]:
                case ["GET", "health"]:
                    self.answer(200, "OK")
                case ["POST", "execute"]:
                    self.execute(body)
                case ["POST", "contexts"]:
                    self.answer(200, contexts.add(body.get("language"), body.get("cwd")).info)
                case ["GET", "contexts"]:
                    self.answer(200, [each.info for each in list(contexts.by_id.values())])
                case ["POST", "contexts", id, "restart"]:
                    self.stop(contexts.find(id))
                case ["DELETE", "contexts", id]:
                    context = contexts.find(id)
                    contexts.by_id.pop(id, None)
                    self.stop(context)
                case _:
                    raise Refused(404, "There is no such route.")
        except Refused as refusal:
            self.answer(*refusal.args)
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            self.answer(400, f"The request is malformed: {error!r}")

    def stop(self, context: Context) -> None:
        context.kernel.kill()  # A cell that never ends would keep the lock.
        with context.lock:
            context.stop()
        self.answer(200)

    def execute(self, body: dict[str, Any]) -> None:
        id = body.get("context_id")
        context = contexts.find(id) if id else contexts.default(body.get("language"))
        code = str(body["code"])
        variables = {str(name): str(value) for name, value in (body.get("env_vars") or {}).items()}
        if variables and not context.kernel.takes_variables:
            remedy = "Give them when the sandbox is created."
            raise Refused(400, f"Variables for one cell are not supported in {context.info['language']}. {remedy}")
        if any(not name or "=" in name or "\0" in name + value for name, value in variables.items()):
            raise Refused(400, "A variable has a NUL character, or a name that is empty or has '='.")
        with context.lock:
            if self.has_left():  # It gave up while an earlier cell ran.
                return
            self.answer(200)
            for event in context.execute(code, variables, self.has_left):
                with suppress(OSError):
                    self.wfile.write(json.dumps(event).encode() + b"\n")

    def has_left(self) -> bool:
        """The SDKs close the connection at a timeout."""
        return bool(select.select([self.connection], [], [], 0)[0])

    do_GET = do_POST = do_DELETE = route


if __name__ == "__main__":
    contexts = Contexts()
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
