"""Runs a real agent, or gh, with a login that is stored on the host, and prints what happened.

These programs call home, so this refuses to run anywhere but in a network namespace with no route. There, every
name leads to this script's own server.
"""

import base64
import json
import os
import ssl
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import trustme

from sandbox import SandboxPolicy, SyncSandbox
from sandbox._guardrails import proxy
from tests.agents.model import Model, claudes_steps

NAMES = ("api.anthropic.com", "api.openai.com", "chatgpt.com", "auth.openai.com", "api.github.com", "github.com")
ACCOUNT = "made-up-77-real"
STARTS = {
    "claude": ["claude", "--dangerously-skip-permissions", "-p", "Mend the first sum."],
    # With a login it would compress its requests by zstd, which the scripted model does not read.
    "codex": ["codex", "exec", "-c", "features.enable_request_compression=false", "Mend the first sum."],
}


def store_login(agent, number, seconds_left=3600):
    """Writes the file as the agent does, and returns the token. Each has the form that the model searches for."""
    token = f"made-up-{number}-real"
    expires = int(time.time() + seconds_left)
    if agent == "claude":
        file = Path(os.environ.get("CLAUDE_CONFIG_DIR", Path.home() / ".claude"), ".credentials.json")
        fields = {"accessToken": token, "refreshToken": "made-up-99-real", "expiresAt": expires * 1000}
        login = {"claudeAiOauth": fields}
    else:
        file = Path(os.environ.get("CODEX_HOME", Path.home() / ".codex"), "auth.json")
        claims = base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode().rstrip("=")
        token = f"e30.{claims}.{token}"
        tokens = {"access_token": token, "refresh_token": "made-up-99-real", "account_id": ACCOUNT}
        login = {"OPENAI_API_KEY": None, "tokens": tokens}
    file.parent.mkdir(exist_ok=True)
    file.with_name("new").write_text(json.dumps(login))
    file.with_name("new").replace(file)
    return token


class Service(Model):
    """Answers 401 to all but the current token."""

    def parse_request(self):
        parsed = super().parse_request()
        if parsed:
            credential = self.headers["x-api-key"] or self.headers["Authorization"] or ""
            self.credential = credential.rpartition(" ")[2]
            account = self.headers["ChatGPT-Account-ID"]
            self.server.seen.append([self.command, self.headers["Host"], self.path, self.credential, account])
        return parsed

    def do_GET(self):
        if self.credential != self.server.token:
            self.answer(401, b"{}")
        elif self.path.endswith("/accounts/check"):
            # Codex looks for its own account here. It finds it since the proxy puts the placeholder back.
            route = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
            self.answer(200, json.dumps({"accounts": [{"id": ACCOUNT, **route}]}).encode())
        else:
            super().do_GET()

    def do_POST(self):
        if self.credential != self.server.token:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(401, b'{"type": "error", "error": {"type": "authentication_error", "message": "Expired."}}')
        elif "/messages" in self.path or self.path.endswith("/responses"):
            self.server.on_turn()
            super().do_POST()
        else:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(404, b"{}")


def serve(handler, workspace):
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    async def resolve(host):
        return ["127.0.0.1"]

    proxy.resolve = resolve
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*NAMES).configure_cert(context)
    os.environ["SSL_CERT_FILE"] = str(Path(workspace).with_name("authority.pem"))
    authority.cert_pem.write_to_path(os.environ["SSL_CERT_FILE"])
    server = ThreadingHTTPServer(("127.0.0.1", 443), handler)
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.seen = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def with_loopback(policy):
    return policy.replace(network=[*policy.network, "127.0.0.0/8"])


def run_agent(agent, case, workspace):
    server = serve(Service, workspace)
    server.keys, server.bodies, server.results, server.last_words = set(), [], [], "All done."
    server.steps_after = lambda count: claudes_steps(workspace)[count:]
    tokens = [store_login(agent, 1, seconds_left=-60 if case == "expired" else 3600)]
    server.token = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("OPENAI_API_KEY") or tokens[0]
    if case == "expired":
        server.token = "another"

    def on_turn():
        if case == "replaced" and server.results and len(tokens) == 1:
            tokens.append(store_login(agent, 2))
            server.token = tokens[1]

    server.on_turn = on_turn
    with SyncSandbox(workspace, with_loopback(SandboxPolicy.preset(agent))) as box:
        done = box.run(STARTS[agent], timeout=100, env={"CLAUDE_CODE_MAX_RETRIES": "1"})
    return {"done": done.model_dump(mode="json"), "tokens": tokens, "seen": server.seen, "results": server.results}


class GitHub(Service):
    """Knows one user and one repository, and only with the current token."""

    def do_GET(self):
        basic = base64.b64encode(f"x-access-token:{self.server.token}".encode()).decode()
        if self.headers["Host"] == "api.github.com" and self.credential == self.server.token:
            self.answer(200, b'{"login": "a-person"}')
        elif self.headers["Host"] == "github.com" and self.credential == basic:
            file = self.server.root / self.path.partition("?")[0].lstrip("/")
            self.answer(*((200, file.read_bytes(), "text/plain") if file.is_file() else (404, b"")))
        else:
            self.answer(401, b'{"message": "Bad credentials"}')


def run_gh(policy_file, root, workspace):
    server = serve(GitHub, workspace)
    server.root = Path(root)

    def sign_in(token):
        server.token = token
        hosts = Path.home() / ".config/gh/hosts.yml"
        hosts.parent.mkdir(parents=True, exist_ok=True)
        hosts.write_text(f"github.com:\n  user: a-person\n  oauth_token: {token}\n")
        hosts.with_name("config.yml").write_text('version: "1"\n')

    ask = "gh api user --jq .login"
    search = "grep -rlsa -D skip 'made-up-[0-9]*-real' /proc/[0-9]*/environ /dev/shm /etc /tmp ~ ."
    sign_in("made-up-1-real")
    with SyncSandbox(workspace, with_loopback(SandboxPolicy.load(policy_file))) as box:
        before = box.run(f"{ask}; gh auth token; git clone -q https://github.com/app.git; cat app/hello.txt")
        sign_in("made-up-2-real")
        after = box.run(f"{ask} >/dev/null; {ask}; {search}")
    return {"before": before.model_dump(mode="json"), "after": after.model_dump(mode="json"), "seen": server.seen}


if __name__ == "__main__":
    print(json.dumps(run_gh(*sys.argv[2:]) if sys.argv[1] == "gh" else run_agent(*sys.argv[1:])))
