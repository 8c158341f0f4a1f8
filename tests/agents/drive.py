"""Runs an agent under its preset against the scripted model, and prints what happened.

Agents call home, so this refuses to run anywhere but in a network namespace with no route.
"""

import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import trustme
from model import AIDERS_ANSWER, Model, claudes_steps, opencodes_steps

KEY = "made-up-0123456789-real"
STARTS = {
    "claude": [
        ["claude", "--dangerously-skip-permissions", "-p", "Mend the first sum."],
        ["claude", "--continue", "-p", "And again."],
    ],
    "codex": [["codex", "exec", "Mend the first sum."], ["codex", "exec", "resume", "--last", "And again."]],
    "gemini": [["gemini", "--yolo", "--skip-trust", "-p", "Mend the first sum."]],
    "opencode": [["opencode", "run", "Mend the first sum."]],
    "aider": [["aider", "--yes-always", "--message", "Mend the first sum.", "sums.py"]],
}


def start_model(agent, workspace):
    """Returns the server, and the environment in which `sandbox run` reaches it."""
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(bundle := Path(workspace).with_name("authority.pem"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.workspace, server.keys, server.bodies, server.results = workspace, set(), [], []
    steps = opencodes_steps(workspace) if agent == "opencode" else claudes_steps(workspace)
    server.steps_after = lambda count: steps[count:]
    server.last_words = AIDERS_ANSWER if agent == "aider" else "All done."
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"https://localhost:{server.server_port}"
    given = {
        "claude": {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": address},
        "codex": {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{address}/v1"},
        "gemini": {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": address},
        "opencode": {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": f"{address}/v1"},
        "aider": {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": address},
    }
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "SANDBOX_STATE_DIR")}
    return server, {**kept, **given[agent], "SSL_CERT_FILE": str(bundle)}


def main(agent, workspace):
    server, environment = start_model(agent, workspace)
    runs = []
    for words in STARTS[agent]:
        server.bodies.clear()
        if agent == "codex":  # it does not read the variable itself
            words = [*words[:2], "-c", f"openai_base_url={environment['OPENAI_BASE_URL']}", *words[2:]]
        command = [sys.executable, "-P", "-m", "sandbox", "run", "--policy", agent, "--timeout", "100", "--", *words]
        done = subprocess.run(
            command, cwd=workspace, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        runs.append(
            {"code": done.returncode, "stdout": done.stdout, "stderr": done.stderr, "sent": json.dumps(server.bodies)}
        )
    print(json.dumps({"runs": runs, "keys": sorted(server.keys), "key": KEY, "results": server.results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
