"""Programs that know of no proxy reach what the allow-list names, and nothing else."""

import os
import shutil
import socket
import subprocess
from glob import glob

import pytest

from sandbox import SyncSandbox
from sandbox._guardrails import dialer, proxy
from tests import support
from tests.guardrails.servers import web_server

JAVA = """class Get { public static void main(String[] words) throws Exception {
    new java.net.URL(words[0]).openStream().transferTo(System.out);
} }"""


@pytest.fixture
def plain(site, server):
    with web_server(site) as started:
        yield started


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def listens(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    "command",
    ["java Get.java URL", """node -e 'fetch("URL").then(r => r.text()).then(t => process.stdout.write(t))'"""],
    ids=["java", "node"],
)
def test_java_and_nodes_fetch(project, plain, command):
    support.require_program(command.split()[0])
    (project / "Get.java").write_text(JAVA)
    port = plain.server_port
    with SyncSandbox(
        project, support.policy_for("bubblewrap", network=[f"*.allowed.test:{port}", "127.0.0.0/8"])
    ) as box:
        assert box.run(command.replace("URL", f"http://a.allowed.test:{port}/hello.txt")).stdout == "hello\n"
        denied = box.run(command.replace("URL", f"http://other.test:{port}/hello.txt"))
    assert denied.exit_code and "--allow-host other.test " in denied.notices[0] and len(plain.requests) == 1


def test_a_usual_port_is_reached_and_another_is_denied_by_name(confined, project, plain, monkeypatch):
    dial = dialer.Dialer._dial
    monkeypatch.setattr(dialer.Dialer, "_dial", lambda self, hosts, port: dial(self, hosts, plain.server_port))
    with SyncSandbox(project, confined.replace(network=["allowed.test", "127.0.0.0/8"])) as box:
        direct = "curl -sS --noproxy '*' http://allowed.test"
        assert box.run(f"{direct}/hello.txt").stdout == "hello\n"
        assert "--allow-host allowed.test:22 " in box.run(f"{direct}:22/hello.txt").notices[0]
        assert "Host header" in box.run(f"{direct}/hello.txt -H Host:other.test").notices[0]
    assert len(plain.requests) == 1


def test_a_name_that_is_not_listed_is_never_looked_up_on_the_host(confined, project, server, monkeypatch):
    asked = []
    monkeypatch.setattr(proxy, "resolve", asked.append)
    with SyncSandbox(project, confined.replace(network=["allowed.test"])) as box:
        done = box.run("for n in $(seq 300); do getent hosts $n.other.test; done; getent hosts allowed.test")
    assert done.stdout.split()[1:] == ["allowed.test"] and not asked


def test_odd_questions_and_many_names_do_not_harm_the_supervisor(project):
    script = """
import random, socket
random.seed(1)
asker = socket.socket(type=socket.SOCK_DGRAM)
for size in range(600):
    asker.sendto(random.randbytes(size), ("127.0.0.1", 53))
print(len({socket.gethostbyname(f"n{number}.allowed.test") for number in range(600)}))
"""
    with SyncSandbox(project, support.policy_for("bubblewrap", network=["*.allowed.test"])) as box:
        assert box.run(["python3", "-c", script]).stdout == "600\n"


def test_git_over_ssh(project, site, server, tmp_path):
    support.require_program("/usr/sbin/sshd")
    for name in (tmp_path / "host", project / "key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    port = free_port()
    options = [f"HostKey={tmp_path}/host", f"AuthorizedKeysFile={project}/key.pub", "StrictModes=no", "PidFile=none"]
    options += [f"ListenAddress=127.0.0.1:{port}", "UsePAM=yes"]
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", os.devnull, *(f"-o{each}" for each in options)]) as sshd:
        try:
            support.wait_until(lambda: listens(port))
            policy = support.policy_for("bubblewrap", network=[f"allowed.test:{port}", "127.0.0.0/8"])
            with SyncSandbox(project, policy) as box:
                ssh = "ssh -i key -o StrictHostKeyChecking=accept-new"
                done = box.run(
                    f"git clone -q ssh://allowed.test:{port}{site}/app.git && ls ~/.ssh", env={"GIT_SSH_COMMAND": ssh}
                )
        finally:
            sshd.terminate()
    assert (project / "app/hello.txt").exists() and done.stdout.startswith("known_hosts"), done


@pytest.mark.parametrize("host", ["localhost", "allowed.test"])
def test_a_database_client(project, server, host):
    if not (programs := glob("/usr/lib/postgresql/*/bin/postgres")):
        support.missing("PostgreSQL")
    folder, port = os.path.dirname(programs[0]), free_port()
    user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    data = subprocess.check_output(["mktemp", "-d"], text=True, **user).strip()
    try:
        subprocess.run([f"{folder}/initdb", "-NU", "me", data], capture_output=True, check=True, **user)
        with subprocess.Popen(
            [programs[0], "-D", data, "-k", "", "-p", str(port)], stderr=subprocess.DEVNULL, **user
        ) as database:
            try:
                support.wait_until(lambda: not subprocess.call([f"{folder}/pg_isready", "-qh127.0.0.1", f"-p{port}"]))
                with SyncSandbox(
                    project, support.policy_for("bubblewrap", network=[f"{host}:{port}", "127.0.0.0/8"])
                ) as box:
                    done = box.run(f"psql -h {host} -p {port} -U me -Atc 'select 6 * 7' postgres")
            finally:
                database.terminate()
    finally:
        shutil.rmtree(data)
    assert done.stdout == "42\n", done
