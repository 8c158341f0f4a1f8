"""Secrets in HTTPS requests: real programs, with no flags, against a server that has a private authority."""

import base64
import os
import subprocess

import pytest
import trustme

from sandbox import PolicyError, SandboxPolicy, SyncSandbox
from tests import support
from tests.guardrails.servers import PIP, TOKEN, web_server

JAVA = """class Get { public static void main(String[] words) throws Exception {
    var connection = new java.net.URL(words[0]).openConnection();
    connection.setRequestProperty("X-Key", System.getenv("KEY"));
    connection.getInputStream().transferTo(System.out);
} }"""
NODE = """const answer = await fetch(process.env.URL + "/hello.txt", {headers: {"X-Key": process.env.KEY}});
console.log(await answer.text());"""
GET = 'connection.request("GET", "/hello.txt", None, key); print(connection.getresponse().read())'
CURL = 'curl -sS -H "X-Key: $KEY"'
CONNECTED = """
import http.client, os
host, port = "allowed.test", int(os.environ["PORT"])
connection, key = http.client.HTTPSConnection(host, port), {"X-Key": os.environ["KEY"]}
"""


@pytest.fixture
def settings(server, project, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str((project / "ca.pem").rename(project.parent / "ca.pem")))
    port = server.server_port
    secret = {"from_env": "MADE_UP", "hosts": ["allowed.test"], "header": "X-Key: {value}", "https": True}
    network = [f"allowed.test:{port}", f"other.test:{port}", "127.0.0.0/8"]
    return {
        "network": network,
        "secrets": {"KEY": secret},
        "env": {"PORT": str(port), "URL": f"https://allowed.test:{port}"},
    }


@pytest.fixture
def keyed(confined, project, settings):
    with SyncSandbox(project, confined.replace(**settings)) as box:
        yield box


def keys(server):
    return [headers["X-Key"] for _, headers in server.requests]


@pytest.mark.parametrize(
    ("program", "command"),
    [
        ("curl", f"{CURL} $URL/hello.txt"),
        ("git", 'git -c "http.extraHeader=X-Key: $KEY" clone -q $URL/app.git && cat app/hello.txt'),
        (
            "python3",
            f"""python3 -c '{CONNECTED}{GET}'""",
        ),
        (
            "node",
            """node get.mjs""",
        ),
        ("java", "java Get.java $URL/hello.txt"),
    ],
    ids=lambda value: value.split()[0],
)
def test_programs_trust_the_authority_and_the_server_gets_the_value(keyed, project, server, program, command):
    support.require_program(program)
    if program in ("node", "java") and keyed.enforcement.backend == "docker":
        pytest.skip("the image does not have it")
    support.write_files(project, {"Get.java": JAVA, "get.mjs": NODE})
    done = keyed.run(command)
    assert done.exit_code == 0 and "hello" in done.stdout, done
    assert set(keys(server)) == {TOKEN}


def test_pip_and_git_get_a_password(confined, project, server, settings):
    settings["secrets"]["KEY"] |= {"header": None, "basic_user": "me"}
    with SyncSandbox(project, confined.replace(**settings)) as box:
        done = box.run(f"git clone -q $URL/app.git && {PIP} install -q --target deps -i $URL/simple greeting")
        assert done.exit_code == 0, done
        sent = "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
        assert {headers["Authorization"] for _, headers in server.requests} == {sent}
        box.run("curl -u you:yours $URL/hello.txt")
    assert server.requests[-1][1]["Authorization"] == "Basic " + base64.b64encode(b"you:yours").decode()


def test_neither_the_value_nor_the_authoritys_key_is_inside(keyed):
    assert keyed.run(f"{CURL} $URL/hello.txt").stdout == "hello\n"
    assert "placeholder" in keyed.run("echo $KEY").stdout
    places = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /dev/shm /tmp ~"
    assert keyed.run(f"grep -rlsaE -D skip 'made-up-[0-9a-f]*ef|PRIVATE[ ]KEY' {places}").stdout == ""
    assert "authorities.pem" in keyed.run(f"grep -rlsa -D skip 'BEGIN[ ]CERTIFICATE' {places}").stdout


@pytest.mark.parametrize(
    "command",
    [
        f"{CURL} https://other.test:$PORT/echo",
        'curl -sS -H "X-Other: $KEY" -d "$KEY" "$URL/echo?$KEY"',
        f"{CURL} -H Host:other.test:$PORT $URL/echo",
        f"{CURL} --request-target https://other.test:$PORT/echo $URL",
        f"{CURL} -X TRACE $URL/echo",
        f"{CURL} --proxytunnel http://allowed.test:$PORT/echo",
    ],
    ids=["another host", "another place", "another Host", "a whole URL", "TRACE", "no TLS"],
)
def test_nothing_else_gets_the_value(keyed, server, command):
    assert "REDACTED" not in keyed.run(command).stdout
    assert TOKEN not in str([(line, str(headers)) for line, headers in server.requests])


def test_a_redirect_does_not_take_the_value_along(keyed, server):
    assert keyed.run(f'{CURL} -L "$URL/redirect?https://other.test:$PORT/hello.txt"').stdout == "hello\n"
    assert keys(server)[0] == TOKEN and "placeholder" in keys(server)[1]


def test_each_request_on_a_kept_connection_is_filled_in_and_checked(keyed, server):
    script = """
for headers in (key, key, {**key, "Host": f"other.test:{port}"}):
    connection.request("POST", "/", b"x" * 300_000 if headers is key else None, headers)
    answer = connection.getresponse()
    print(answer.status, len(answer.read()) == 300_000)
"""
    done = keyed.run(["python3", "-c", CONNECTED + script])
    assert done.stdout == "200 True\n200 True\n403 False\n", done
    assert keys(server) == [TOKEN, TOKEN] and len(server.clients) == 1


def test_a_response_streams(keyed, server):
    job = keyed.start(f"{CURL} -N $URL/stream")
    assert job.read(wait=30).text == "first\n"
    server.may_go_on.set()
    assert job.wait(30) == 0 and job.read().text == "first\nlast\n"


def test_a_websocket_passes(keyed, server):
    script = """
connection.request("GET", "/", None, {**key, "Upgrade": "websocket", "Connection": "Upgrade"})
stream = connection.sock.makefile("rwb", 0)
while stream.readline() != b"ready\\n": pass
stream.write(b"ping\\n")
print(stream.read())
"""
    assert keyed.run(["python3", "-c", CONNECTED + script]).stdout == "b'PING\\n'\n"
    assert keys(server) == [TOKEN]


def test_the_real_server_is_verified(confined, project, site, settings):
    with web_server(site, trustme.CA().issue_cert("allowed.test")) as impostor:
        settings["network"].append(host := f"allowed.test:{impostor.server_port}")
        with SyncSandbox(project, confined.replace(**settings)) as box:
            done = box.run(f"{CURL} https://{host}/hello.txt")
    assert "certificate is not trusted" in done.notices[0] and "hello" not in done.stdout and not impostor.requests


def test_an_address_from_the_hosts_variable_takes_the_place_of_the_hosts(project, server, settings, monkeypatch):
    settings["secrets"]["KEY"]["url_from_env"] = "GATEWAY"
    policy = support.policy_for("bubblewrap", **settings)
    monkeypatch.setenv("GATEWAY", f"https://localhost:{server.server_port}/")
    with SyncSandbox(project, policy) as box:
        box.run(f"{CURL} ${{GATEWAY}}hello.txt; {CURL} $URL/hello.txt")
    assert keys(server)[0] == TOKEN and "placeholder" in keys(server)[1]
    for wrong in ("http://allowed.test:1", "https://me:word@localhost", "localhost", "https://*"):
        monkeypatch.setenv("GATEWAY", wrong)
        with pytest.raises(PolicyError, match="GATEWAY must be"):
            SyncSandbox(project, policy).open()


def test_an_optional_secret_that_is_unset_is_left_out(project, settings, monkeypatch):
    monkeypatch.delenv("MADE_UP")
    settings["secrets"]["KEY"]["optional"] = True
    with SyncSandbox(project, support.policy_for("bubblewrap", **settings)) as box:
        assert box.run('echo "[$KEY]"').stdout == "[]\n"
    with pytest.raises(ValueError, match="needs `hosts`"):
        SandboxPolicy(secrets={"KEY": {"from_env": "MADE_UP", "https": True}})


def test_an_images_own_authorities_stay_trusted(project, settings, server, tmp_path):
    policy = support.policy_for("docker").replace(**settings)
    authority, tag = trustme.CA(), f"rig/authority-{os.urandom(4).hex()}"
    (tmp_path / "image").mkdir()
    authority.cert_pem.write_to_path(tmp_path / "image/own.pem")
    authority.issue_cert("inside.test").cert_chain_pems[0].write_to_path(project / "issued.pem")
    trustme.CA().issue_cert("inside.test").cert_chain_pems[0].write_to_path(project / "strangers.pem")
    (tmp_path / "image/Dockerfile").write_text(
        f"FROM {support.DEBIAN}\nCOPY own.pem /etc/ssl/certs/ca-certificates.crt"
    )
    subprocess.run(["docker", "build", "-q", "-t", tag, tmp_path / "image"], check=True, capture_output=True)
    try:
        with SyncSandbox(project, policy.replace(container={"image": tag})) as box:
            assert box.run("openssl verify issued.pem").exit_code == 0
            assert box.run("openssl verify strangers.pem").exit_code == 2
            assert box.run(f"{CURL} $URL/hello.txt").exit_code == 0
    finally:
        subprocess.run(["docker", "rmi", tag], check=True, capture_output=True)
    assert keys(server) == [TOKEN]
