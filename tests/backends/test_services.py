"""`container.compose` on real engines: services that find each other and nothing else, and go with their owner."""

import fcntl
import http.server
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from sandbox import BackendError, PolicyError, RequestError, Sandbox, SandboxPolicy, SyncSandbox
from sandbox._backends.compose import bridges
from sandbox._backends.compose.resources import LABEL, prune_resources
from sandbox._backends.docker import disk
from sandbox._backends.docker.engine import connect
from tests import support
from tests.support import write_files

pytestmark = pytest.mark.anyio

SHOP = """
services:
  default:
    image: rig/busybox
    command: sleep 100000
    working_dir: /tmp
    environment: {GREETING: "${WORD:-hello} $$5", EMPTY: "$ON_THE_HOST"}
    env_file: agent.env
    volumes: ["shared:/shared:ro", "./note.txt:/etc/task/note.txt"]
    networks: [front]
    depends_on:
      web: {condition: service_healthy}
  web:
    image: rig/busybox
    command: sh -c 'sleep 1; exec httpd -f -p 80 -h /site'
    hostname: shop
    mem_limit: 256m
    volumes: ["./site:/site", "shared:/shared"]
    networks: {front: {aliases: [shop.test]}, back: }
    healthcheck: {test: "wget -qO- http://127.0.0.1/", interval: 1s, retries: 30}
    depends_on:
      seed: {condition: service_completed_successfully}
  seed:
    image: rig/busybox
    command: sh -c 'echo seeded >/shared/state'
    volumes: ["shared:/shared"]
    networks: [back]
networks: {front: , back: {internal: true}}
volumes: {shared: }
"""
SHOP_FILES = {"compose.yaml": SHOP, "site/index.html": "page\n", "note.txt": "note\n", "agent.env": "A='1 2'\n"}
PAIR = """
services:
  default: {image: rig/debian, command: sleep 100000, volumes: ["data:/data"]}
  other: {image: rig/debian, command: sleep 100000}
volumes: {data: }
"""
ENGINES = [None, *(pytest.param(rig, marks=pytest.mark.long) for rig in ("newer-docker", "newer-podman"))]


@pytest.fixture
def engine(request, monkeypatch):
    support.require("busybox")
    if rig := getattr(request, "param", None):
        support.use_engine(rig, monkeypatch)
    return connect().api


def policy(folder, **changes):
    return SandboxPolicy(extends="machine", container={"compose": folder / "compose.yaml"}).replace(**changes)


def owned_by(api, pid):
    filters = {"label": LABEL}
    found = [*api.containers(all=True, filters=filters), *api.networks(filters=filters)]
    found += api.volumes(filters=filters)["Volumes"] or ()
    return [each for each in found if each["Labels"]["workspace-sandbox.owner"].startswith(f"{pid} ")]


@pytest.fixture
def listener():
    """A web server of the test's own, on every address of the host."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"host")

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6

    with Server(("::", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_services_start_in_order_and_find_each_other(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("ON_THE_HOST", "private")
    write_files(tmp_path, SHOP_FILES)
    with SyncSandbox(None, policy(tmp_path, network=[])) as box:
        assert box.services == ["default", "web", "seed"]
        assert box.run("for name in web shop shop.test; do wget -Y off -qO- http://$name/; done").stdout == "page\n" * 3
        assert box.run('echo "$GREETING|$EMPTY|$A"; pwd').stdout == "hello $5||1 2\n/tmp\n"
        assert (
            box.run("cat /shared/state /etc/task/note.txt; touch /shared/x || echo no").stdout == "seeded\nnote\nno\n"
        )
        assert "shop.test" in box.run("echo $no_proxy").stdout.split(",")
        assert "seed" not in box.run("cat /etc/hosts").stdout

        web = box.service("web")
        assert web.run("hostname; grep -c seed /etc/hosts; echo changed >/site/index.html").stdout == "shop\n1\n"
        web.upload(tmp_path / "note.txt", "/site/note.txt")
        assert box.run("wget -Y off -qO- http://web/note.txt").stdout == "note\n"
        with pytest.raises(RequestError, match="web"):
            box.service("wbe")
        assert owned_by(engine, os.getpid())
    assert (tmp_path / "site/index.html").read_text() == "page\n"
    assert not owned_by(engine, os.getpid())


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
async def test_one_allow_list_is_the_only_way_out(engine, tmp_path, listener):
    write_files(tmp_path, {"compose.yaml": PAIR})
    fetch = f"curl -sf -m 5 --noproxy '' http://localhost:{listener}/"
    async with Sandbox(None, policy(tmp_path, network=[])) as box:
        both = (box, box.service("other"))
        assert [(await each.run(fetch)).stdout for each in both] == ["", ""]
        await box.set_network([f"localhost:{listener}"])
        assert [(await each.run(fetch)).stdout for each in both] == ["host", "host"]
        await box.set_network([])

        # The first address of the subnet is where an engine puts the host.
        address = (await box.run("getent hosts other")).stdout.split()[0]
        gateway = address.rpartition(".")[0] + ".1"
        assert (await box.run(f"curl -s -m 1 --noproxy '*' http://{gateway}:{listener}/")).stdout == ""
        assert "eth" not in (await box.run("cat /proc/net/if_inet6")).stdout
        capabilities = (await box.run("grep CapBnd /proc/self/status")).stdout.split()[1]
        assert not int(capabilities, 16) & 1 << 13  # NET_RAW


# It sends each address as text, to that address, straight onto the bridge. 25 is SO_BINDTODEVICE.
SEND = r"""
use Socket;
socket(my $socket, AF_INET, SOCK_DGRAM, 0) or die $!;
setsockopt($socket, SOL_SOCKET, 25, "eth0") or die $!;
setsockopt($socket, SOL_SOCKET, SO_BROADCAST, 1) or die $!;
my $port = shift;
send($socket, $_, MSG_DONTROUTE, sockaddr_in($port, inet_aton($_))) or die $! for @ARGV;
"""


@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["here", "elsewhere"])
@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_no_datagram_crosses_the_bridge_to_the_host(engine, tmp_path, monkeypatch, is_elsewhere):
    if os.geteuid() != 0:
        pytest.skip("The control changes a setting of the bridge.")
    write_files(tmp_path, {"compose.yaml": PAIR})
    if is_elsewhere:  # We then see no bridge, as with an engine that is rootless or on another machine.
        monkeypatch.setattr(bridges, "_SETTINGS", tmp_path)
    with socket.socket(type=socket.SOCK_DGRAM) as listening, SyncSandbox(None, policy(tmp_path)) as box:
        (network,) = [each for each in owned_by(engine, os.getpid()) if "IPAM" in each]
        details = engine.inspect_network(network["Name"])
        bridge = f"br-{details['Id'][:12]}"
        if connect().is_podman:
            url = f"{engine.base_url}/v4.0.0/libpod/networks/{network['Name']}/json"
            bridge = engine.get(url).json()["network_interface"]
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, bridge.encode())
        listening.bind(("", 0))
        listening.settimeout(30)
        port = str(listening.getsockname()[1])
        docker0 = fcntl.ioctl(listening, 0x8915, b"docker0".ljust(40, b"\0"))  # SIOCGIFADDR
        addresses = [socket.inet_ntoa(docker0[20:24]), "255.255.255.255", "224.0.0.1"]
        setting = Path("/proc/sys/net/ipv4/conf", bridge, "rp_filter")
        ours = setting.read_text()

        setting.write_text("0")
        assert box.run(["perl", "-e", SEND, port, *addresses]).stderr == ""
        if not int(Path("/proc/sys/net/ipv4/conf/all/rp_filter").read_text()):
            assert {listening.recv(100).decode() for _ in addresses} == set(addresses)

        setting.write_text(ours)
        assert box.run(["perl", "-e", SEND, port, *addresses]).stderr == ""
        listening.settimeout(0.5)
        with pytest.raises(TimeoutError):
            listening.recv(100)


def test_a_bridge_that_cannot_be_closed_or_found_is_refused(engine, tmp_path, monkeypatch):
    def refuse(path, text):
        raise PermissionError

    write_files(tmp_path, {"all/rp_filter": "0\n", "off/rp_filter": "0\n", "on/rp_filter": "2\n"})
    monkeypatch.setattr(bridges, "_SETTINGS", tmp_path)
    monkeypatch.setattr(Path, "write_text", refuse)
    bridges.close_to_host(connect(), "on", "")
    with pytest.raises(PolicyError, match="sudo sysctl"):
        bridges.close_to_host(connect(), "off", "")
    with pytest.raises(PolicyError, match="cannot be found"):
        bridges.close_to_host(connect(), "br-nowhere", "")


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_a_copied_file_is_never_written_into_a_mount_of_the_host(engine, tmp_path):
    volumes = "['../logs:/logs', './note:/logs/old', './note:/fixed:ro']"
    compose = f"services: {{app: {{image: rig/busybox, volumes: {volumes}}}}}"
    write_files(tmp_path, {"task/compose.yaml": compose, "task/note": "the task's\n", "logs/old": "the host's\n"})
    with SyncSandbox(None, policy(tmp_path / "task", filesystem={"writable": [tmp_path / "logs"]})) as box:
        done = box.run("cat /logs/old; echo changed >/logs/old; echo more >/fixed || echo no")
    assert (tmp_path / "logs/old").read_text() == "the host's\n"
    assert (tmp_path / "task/note").read_text() == "the task's\n"
    assert done.stdout == "the task's\nno\n"


@pytest.mark.long
def test_a_copied_file_counts_on_the_disk(engine, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("Only root can measure a volume.")
    compose = "services: {app: {image: rig/busybox, volumes: ['./note:/note']}}"
    write_files(tmp_path, {"compose.yaml": compose, "note": ""})
    with SyncSandbox(None, policy(tmp_path, limits={"disk": "8MiB"})) as box, pytest.raises(BackendError, match="disk"):
        box.run("head -c 20000000 /dev/zero >/note; sleep 60")


def test_a_volume_that_cannot_be_read_does_not_end_the_sandbox(engine, tmp_path, monkeypatch):
    """It is so for an ordinary user, and under an engine on another machine."""
    mounts = [{"Type": "volume", "RW": True, "Source": str(tmp_path / "out-of-reach")}]
    monkeypatch.setattr(engine, "inspect_container", lambda id: {"Mounts": mounts})
    monkeypatch.setattr(disk.Meter, "_as_the_engine_tells", lambda self: 7)
    assert disk.Meter(connect(), "any", lambda: None).usage() == 7


async def test_a_services_name_server_applies_only_to_an_open_network(engine, tmp_path):
    write_files(tmp_path, {"compose.yaml": f"services: {{main: {{image: {support.BUSYBOX}, dns: 192.0.2.53}}}}"})
    for network, applies in (("open", True), ("none", False)):
        async with Sandbox(None, policy(tmp_path, network=network)) as box:
            assert ("192.0.2.53" in (await box.run("cat /etc/resolv.conf")).stdout) == applies


@pytest.mark.long
async def test_an_open_network_reaches_the_host_and_the_neighbours(engine, tmp_path, listener):
    write_files(tmp_path, {"compose.yaml": PAIR})
    gateway = engine.inspect_network("bridge")["IPAM"]["Config"][0]["Subnet"].rpartition(".")[0] + ".1"
    async with Sandbox(None, policy(tmp_path, network="open")) as box:
        assert (await box.run(f"curl -s -m 5 http://{gateway}:{listener}/")).stdout == "host"
        routes = [line.split() for line in (await box.run("cat /proc/net/route")).stdout.splitlines()]
        assert [bytes.fromhex(each[2])[::-1] for each in routes if each[1] == "00000000"] == [socket.inet_aton(gateway)]
        assert "refused" in (await box.run("curl -v -m 5 http://other:1/")).stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "command: sleep 1000, healthcheck: {test: 'echo ill; false', interval: 10ms}",
            "health check still fails.*ill",
        ),
        pytest.param(
            "command: sh -c 'echo broken; exit 3', healthcheck: {test: 'false'}",
            "exit code 3. broken",
            marks=pytest.mark.long,
        ),
    ],
)
async def test_a_service_that_does_not_come_up_fails_the_opening(engine, tmp_path, keys, message):
    services = f"default: {{image: rig/busybox}}, db: {{image: rig/busybox, {keys}}}"
    write_files(tmp_path, {"compose.yaml": f"services: {{{services}}}"})
    with pytest.raises(BackendError, match=f"service db did not come up.*{message}"):
        await Sandbox(None, policy(tmp_path)).open()
    assert not owned_by(engine, os.getpid())


async def test_what_services_cannot_have_is_refused(engine, tmp_path):
    write_files(tmp_path, {"compose.yaml": PAIR})
    with pytest.raises(PolicyError, match="usual runtime"):
        await Sandbox(None, policy(tmp_path, container={"runtime": "runsc"})).open()
    with pytest.raises(PolicyError, match="keep_as"):
        await Sandbox(None, policy(tmp_path), keep_as="kept").open()


@pytest.mark.long
async def test_a_granted_path_is_mounted_and_the_recipe_is_protected(engine, tmp_path):
    compose = f"services: {{app: {{image: rig/busybox, volumes: ['.:/app', '{tmp_path}/logs:/logs']}}}}"
    write_files(tmp_path, {"work/compose.yaml": compose, "logs/old": ""})
    work = tmp_path / "work"
    with pytest.raises(PolicyError, match="outside the task's folder"):
        await Sandbox(work, policy(work)).open()
    async with Sandbox(work, policy(work, filesystem={"writable": [tmp_path / "logs"]})) as box:
        assert (await box.run("pwd; touch /logs/new made; echo A=1 >.env; echo >>compose.yaml")).stdout == "/app\n"
    assert (tmp_path / "logs/new").exists()
    assert sorted(os.listdir(work)) == ["compose.yaml", "made"]
    assert (work / "compose.yaml").read_text() == compose


@pytest.mark.long
@pytest.mark.parametrize("engine", [None, "newer-podman"], indirect=True)
def test_all_goes_with_a_killed_owner(engine, tmp_path):
    write_files(tmp_path, {"compose.yaml": PAIR, "policy.toml": policy(tmp_path).to_toml()})
    program = "import sandbox, sys; box = sandbox.SyncSandbox(None, sys.argv[1]).open(); print(flush=True); input()"
    command = [sys.executable, "-c", program, tmp_path / "policy.toml"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline()
        prune_resources()
        assert len(owned_by(engine, owner.pid)) == 4  # Two containers, a network and a volume.
        owner.kill()
    support.wait_until(lambda: not any("Image" in each for each in owned_by(engine, owner.pid)))
    prune_resources()
    assert not owned_by(engine, owner.pid)
