"""A person's day with Claude Code, on two terminals. It fails at the first step that goes wrong.

Agents call home, so it must run in a network namespace with no route, and in a mount namespace for its own /etc/hosts.
"""

import getpass
import io
import json
import os
import re
import sys
import tarfile
import tempfile
import termios
import threading
import time
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from drive import start_model

from tests import support
from tests.cli.terminals import PROMPT, SANDBOX, host_shell
from tests.guardrails import openssh

ACCESS_TOKEN = "made-up-1111111111-access"
REFRESH_TOKEN = "made-up-2222222222-refresh"
DECOY = "made-up-3333333333-decoy"
REGISTRY_ADDRESS = "192.0.2.10"
GREETING = "Hello from the greeter"
GREETER = f"""
require("http")
  .createServer((request, response) => response.end("{GREETING}"))
  .listen(3000, "127.0.0.1", () => console.log("listening"));
"""
POLICY = """
version = 1
extends = "claude"
# The addresses are listed since a name may not otherwise lead to a private one. That allows no name.
network = ["api.anthropic.com", "git.test:{port}", "127.0.0.1/32", "{registry}/32"]
ssh_agent = ["~/.ssh/id_ed25519.pub"]

# Its question about the folder ignores keys for a moment, with no sign of when that ends. So it is answered here.
[filesystem.setup.settings.".claude.json".fixed]
projects."{workspace}".hasTrustDialogAccepted = true
"""
GIT_SETTINGS = """
[user]
name = A Person
email = a@example.com
signingkey = ~/.ssh/id_ed25519.pub
[gpg]
format = ssh
[commit]
gpgsign = true
"""
INSTALL = "npm install --no-audit --registry http://registry.test greeter"
SERVE = "head -1 <(node node_modules/greeter </dev/null 2>&1)"
PUSH = "git add -A && git commit -qm 'Add the greeter' && git push origin main"


def name_the_servers(folder):
    hosts = folder / "hosts"
    hosts.write_text(f"127.0.0.1 localhost git.test\n{REGISTRY_ADDRESS} registry.test\n")
    openssh.run("mount", "--bind", hosts, "/etc/hosts")
    openssh.run("ip", "address", "add", f"{REGISTRY_ADDRESS}/32", "dev", "lo")


def start_registry(folder):
    """Serves one npm package. Returns the list of the paths that are asked for."""
    manifest = {"name": "greeter", "version": "1.0.0"}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(manifest), "index.js": GREETER}.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    release = {**manifest, "dist": {"tarball": "http://registry.test/greeter.tgz"}}
    listing = {"name": "greeter", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    support.write_files(folder, {"greeter": json.dumps(listing), "greeter.tgz": packed.getvalue()})
    asked = []

    class Registry(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    server = ThreadingHTTPServer((REGISTRY_ADDRESS, 80), partial(Registry, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return asked


def sign_in(home):
    """Leaves what Claude Code stores for a subscriber who has switched its own questions off."""
    expiry = int(time.time() + 3600) * 1000
    login = {"accessToken": ACCESS_TOKEN, "refreshToken": REFRESH_TOKEN, "expiresAt": expiry}
    settings = {"skipDangerousModePermissionPrompt": True}
    files = {
        ".claude/.credentials.json": {"claudeAiOauth": login},
        ".claude/settings.json": settings,
        ".claude.json": {"hasCompletedOnboarding": True, "theme": "dark"},
    }
    support.write_files(home, {name: json.dumps(content) for name, content in files.items()})


def search_for(secrets):
    """A command that names the files that hold one of these. Brackets keep it from finding itself."""
    patterns = " ".join(f"-e '[{secret[0]}]{secret[1:]}'" for secret in secrets)
    # In Claude Code's shell, plain `grep` leaves out what git ignores.
    return f"command grep -rlsa -D skip {patterns}"


class Agent:
    """Claude Code on the first terminal, and the model that tells it what to run."""

    def __init__(self, terminal, model):
        self.terminal = terminal
        self.model = model
        self.commands = []
        model.steps_after = lambda count: [("Bash", {"command": command}) for command in self.commands[count:]]

    def start(self, policy):
        termios.tcsetwinsize(self.terminal.controller, (50, 120))
        claude = "claude --dangerously-skip-permissions"
        self.terminal.type(f"{SANDBOX} run --name day --policy {policy} --tty -- {claude}\n")
        self.terminal.expect("bypass")

    def ask(self, request, answer, *commands):
        """Returns what the terminal has shown until the answer, and the commands' results.

        The interface draws only the cells that change. So the request and the answer are single words in capitals,
        which nothing else on the screen has.
        """
        done = len(self.commands)
        self.commands += commands
        self.model.last_words = answer
        self.terminal.type(f"\x1b[200~{request}\x1b[201~")
        self.terminal.expect(request)
        self.terminal.type("\r")
        shown = self.terminal.expect(answer).decode()
        return shown, self.model.results[done:]


def be_denied_then_allowed(agent, second, asked):
    shown, (refusal,) = agent.ask("INSTALL", "REFUSED", INSTALL)
    assert "403" in refusal and asked == [], refusal
    assert re.search(r"\x1b\](9;|777;notify;)sandbox[^\x1b]*sandbox allow registry\.test", shown), shown
    assert b"registry.test:80" in second.run(f"{SANDBOX} logs")

    assert b"status-0" in second.run(f"{SANDBOX} allow registry.test; echo status-$?")
    _, (installed, served) = agent.ask("RETRY", "SERVING", INSTALL, SERVE)
    assert "added 1 package" in installed and "/greeter.tgz" in asked, installed
    assert served == "listening"


def look_beside(second):
    """The server is on the sandbox's loopback, so only a shell in that very sandbox finds it."""
    fetch = "curl -s http://127.0.0.1:3000; echo fetched-$?"
    assert b"fetched-7" in second.run(fetch)
    second.type(f"{SANDBOX} shell --id day\n")
    second.expect("(sandbox)")
    second.type(f"{fetch}\n")
    second.expect(f"{GREETING}fetched-0")
    second.run("exit")

    assert b"http://127.0.0.1:3000" in second.run(f"{SANDBOX} publish 3000")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open("http://127.0.0.1:3000", timeout=60) as response:
        assert response.read().decode() == GREETING


def push(agent, remote, key):
    _, (pushed,) = agent.ask("PUSH", "DELIVERED", PUSH)
    assert "main -> main" in pushed, pushed
    signers = remote / "signers"
    signers.write_text(f"a@example.com {openssh.public(key)}\n")
    trusting = ("-c", f"gpg.ssh.allowedSignersFile={signers}")
    support.git(remote, *trusting, "verify-commit", "main")
    newest = support.git(remote, *trusting, "log", "-1", "--format=%s %GF", "main")
    assert newest == f"Add the greeter {openssh.fingerprint(key)}\n"


def search_inside(agent, home, workspace, key):
    """By now the login and the key have both been used, and all that used them has left its files."""
    # This line of the file holds the private half of the key.
    secrets = [ACCESS_TOKEN, REFRESH_TOKEN, key.read_text().splitlines()[4]]
    search = search_for([*secrets, DECOY])
    on_the_host = openssh.run("sh", "-c", f"{search} {home}").split()
    assert sorted(on_the_host) == [f"{home}/.claude/.credentials.json", str(key)]

    # The decoy shows that the search works inside too.
    (workspace / "node_modules/decoy").write_text(DECOY)
    places = f"- /proc/[0-9]*/environ /proc/[0-9]*/cmdline /dev/shm /run /etc /tmp ~ {workspace} {home}"
    _, (found,) = agent.ask("SEARCH", "NOTHING", f"env | {search} {places}; echo searched")
    assert set(found.splitlines()) == {f"{workspace}/node_modules/decoy", "searched"}, found
    sent = json.dumps(agent.model.bodies)
    assert [secret for secret in secrets if secret in sent] == []
    assert agent.model.keys == {f"Bearer {ACCESS_TOKEN}"}


def main(workspace):
    workspace = Path(workspace)
    folder = workspace.parent
    home = Path.home()
    model, environment = start_model("claude", workspace)  # It refuses to run where there is a route out.
    del environment["ANTHROPIC_API_KEY"]
    name_the_servers(folder)
    asked = start_registry(folder / "registry")
    sign_in(home)
    key = openssh.new_key(home / ".ssh/id_ed25519")
    host_key = openssh.new_key(folder / "server/host")
    remote = folder / "remote.git"
    support.git(folder, "init", "-q", "--bare", remote)

    with (
        tempfile.TemporaryDirectory() as short,
        openssh.agent(f"{short}/agent", key),
        openssh.server(folder / "server", host_key, [key]) as port,
    ):
        known = f"[git.test]:{port} {openssh.public(host_key)}\n"
        support.write_files(home, {".gitconfig": GIT_SETTINGS, ".ssh/known_hosts": known})
        support.git(workspace, "remote", "add", "origin", f"ssh://{getpass.getuser()}@git.test:{port}{remote}")
        policy = folder / "policy.toml"
        policy.write_text(POLICY.format(port=port, registry=REGISTRY_ADDRESS, workspace=workspace))
        os.environ.clear()
        os.environ.update(environment, SSH_AUTH_SOCK=f"{short}/agent", TERM="xterm-256color")

        with host_shell(workspace) as first, host_shell(workspace) as second:
            agent = Agent(first, model)
            agent.start(policy)
            be_denied_then_allowed(agent, second, asked)
            look_beside(second)
            push(agent, remote, key)
            search_inside(agent, home, workspace, key)
            second.type(f"{SANDBOX} stop\n")
            first.expect(PROMPT)
            second.expect(PROMPT)


if __name__ == "__main__":
    main(*sys.argv[1:])
