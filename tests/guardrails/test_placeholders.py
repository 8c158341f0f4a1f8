"""Where in a request a placeholder gets the value, and to which servers it can be sent."""

import base64
import ssl
import subprocess
import sys
from urllib.parse import quote

import pytest

from sandbox import PolicyError, SandboxPolicy, SyncSandbox
from tests import support
from tests.guardrails.echoing import echoing_server, server_context
from tests.guardrails.servers import PLACEHOLDER, TOKEN

CURL = 'curl -sS -H "X-Key: $KEY"'
SAID = f"invalid key: {PLACEHOLDER}\n"


@pytest.fixture
def echoing(certificate):
    with echoing_server(server_context(certificate)) as server:
        yield server


def test_basic_authentication_gets_the_value(echoing, open_keyed):
    with open_keyed(echoing.server_port) as box:
        done = box.run("curl -sS -u me:$KEY $URL/plain; curl -sS -u $KEY: $URL/plain; curl -sS -u me:own $URL/plain")
    sent = [base64.b64decode(headers["Authorization"].split()[1]).decode() for _, headers in echoing.requests]
    assert sent == [f"me:{TOKEN}", f"{TOKEN}:", "me:own"] and not done.notices


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        ('"$URL/plain?a=1&key=$KEY"', "query:key"),
        ('"http://$HOST/plain?key=$KEY"', "query:key"),
        ('-H "X-Other: $KEY" $URL/plain', "header:x-other"),
        ("$URL/plain/bot$KEY/send", "path"),
    ],
)
def test_elsewhere_a_notice_names_the_setting_and_that_works(echoing, open_keyed, monkeypatch, arguments, place):
    monkeypatch.setenv("MADE_UP", value := f"{TOKEN}&+")
    with open_keyed(echoing.server_port) as box:
        (notice,) = box.run(f"curl -sS {arguments}").notices
    assert notice.endswith(f'[secrets.KEY]: also_in = ["{place}"]')
    with open_keyed(echoing.server_port, also_in=[place]) as box:
        assert not box.run(f"curl -sS {arguments}").notices
        assert box.run('curl -sS "$URL/plain?title=$KEY"').notices
    refused, allowed, other = (f"{path} {headers['X-Other']}" for path, headers in echoing.requests)
    assert PLACEHOLDER in refused and PLACEHOLDER in other and TOKEN not in refused + other
    assert (value if place.startswith("header") else quote(value)) in allowed


def test_a_placeholder_in_a_body_is_told_of_only_if_the_request_has_no_secret(echoing, open_keyed):
    with open_keyed(echoing.server_port) as box:
        assert "leave only `from_env` in secrets.KEY" in box.run("curl -sS -d key=$KEY $URL/plain").notices[0]
        assert not box.run(f"{CURL} -d said=$KEY $URL/plain").notices


@pytest.mark.parametrize("changes", [{"also_in": ["body"]}, {"also_in": ["path"], "https": False}])
def test_a_place_that_cannot_work_is_refused(changes):
    secret = {"from_env": "V", "hosts": ["a.test"], "basic_user": "me", "https": True, **changes}
    with pytest.raises(ValueError, match=r"is no place in a request|needs `https = true`"):
        SandboxPolicy(network=["a.test"], secrets={"KEY": secret})


def test_a_server_that_speaks_http_1_0(certificate, open_keyed):
    with echoing_server(server_context(certificate), "HTTP/1.0") as server, open_keyed(server.server_port) as box:
        done = box.run(f"{CURL} $URL/plain $URL/until_closed $URL/plain && {CURL} -0 $URL/until_closed")
    assert (done.exit_code, done.stdout) == (0, SAID * 4)


def test_an_authority_without_key_usage(tmp_path, open_keyed, monkeypatch):
    support.require_program("openssl")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    script = f"""{new} -subj /CN=Private -keyout ca.key -out ca.pem &&
        {new} -subj /CN=allowed.test -addext subjectAltName=DNS:allowed.test -addext basicConstraints=CA:FALSE \
        -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem"""
    subprocess.run(script, shell=True, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    if sys.version_info < (3, 13):
        lenient = ssl.create_default_context

        def as_strict_as_newer_pythons():
            strict = lenient()
            strict.verify_flags |= ssl.VERIFY_X509_STRICT
            return strict

        monkeypatch.setattr(ssl, "create_default_context", as_strict_as_newer_pythons)
    with echoing_server(context) as server, open_keyed(server.server_port) as box:
        assert box.run(f"{CURL} $URL/plain").exit_code == 0
    assert [headers["X-Key"] for _, headers in server.requests] == [TOKEN]


def test_a_certificate_for_another_name_is_not_blamed_on_its_authority(echoing, workspace):
    secret = {"from_env": "MADE_UP", "hosts": ["other.test"], "basic_user": "me", "https": True}
    host = f"other.test:{echoing.server_port}"
    policy = support.policy_for("bubblewrap", network=[host, "127.0.0.0/8"], secrets={"KEY": secret})
    with SyncSandbox(workspace, policy) as box:
        said = box.run(f"curl -sS https://{host}/plain").stdout
    assert "valid certificate for that name" in said and "SSL_CERT_FILE" not in said and not echoing.requests


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_gateway_on_loopback_gets_the_key_without_tls(workspace, home, monkeypatch, host):
    support.require("bubblewrap")
    ask = 'curl -sS -H "x-api-key: $ANTHROPIC_API_KEY" -H "X-Key: $ANTHROPIC_API_KEY"'
    with echoing_server() as gateway, echoing_server() as other:
        monkeypatch.setenv("ANTHROPIC_API_KEY", TOKEN)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://{host}:{gateway.server_port}")
        policy = SandboxPolicy(extends="claude", network=["api.anthropic.com", f"{host}:{other.server_port}"])
        with SyncSandbox(workspace, policy) as box:
            for option in ("", "--noproxy ''", "--noproxy '' --proxytunnel"):
                assert box.run(f"{ask} {option} $ANTHROPIC_BASE_URL/plain").stdout.startswith("invalid key")
            box.run(f"{ask} http://{host}:{other.server_port}/plain")
    assert [headers["x-api-key"] for _, headers in gateway.requests] == [TOKEN] * 3
    assert "placeholder" in other.requests[0][1]["x-api-key"]


@pytest.mark.parametrize("url", ["http://gateway.test:8900", "http://192.0.2.1:8900", "http://localhost.test"])
def test_a_gateway_elsewhere_needs_tls(workspace, home, monkeypatch, url):
    monkeypatch.setenv("ANTHROPIC_API_KEY", TOKEN)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    with pytest.raises(PolicyError, match="ANTHROPIC_BASE_URL must be"):
        SyncSandbox(workspace, "claude").open()


def test_a_secret_for_localhost_is_still_added_over_tls(echoing, workspace):
    host = f"localhost:{echoing.server_port}"
    secret = {"from_env": "MADE_UP", "hosts": [host], "header": "X-Key: {value}"}
    with SyncSandbox(workspace, support.policy_for("bubblewrap", network=[host], secrets={"KEY": secret})) as box:
        assert box.run(f"curl -sS http://{host}/plain").stdout == SAID
    assert echoing.requests[0][1]["X-Key"] == TOKEN


@pytest.mark.parametrize(
    "address",
    ["http://[:", "http://proxy.test:port", "http://proxy.test:99999", "http://me:p#word@proxy.test", "http://:1"],
)
def test_a_malformed_upstream_proxy_is_a_mistake_in_the_policy(tmp_path, address):
    (tmp_path / "policy.toml").write_text(f'network = ["a.test"]\nupstream_proxy = "{address}"\n')
    with pytest.raises(PolicyError, match="upstream_proxy: is not the address of a proxy") as raised:
        SandboxPolicy.load(tmp_path / "policy.toml")
    assert "#word" not in str(raised.value)


@pytest.mark.parametrize("address", ["http://proxy", "http://[fd00::1]:3128/", "http://me:p%23@ss@192.0.2.1:3128"])
def test_a_well_formed_upstream_proxy_is_accepted(address):
    assert SandboxPolicy(network=["a.test"], upstream_proxy=address).upstream_proxy == address


@pytest.mark.parametrize("variable", ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"])
@pytest.mark.parametrize("is_in_the_workspace", [False, True])
def test_the_proxy_trusts_the_authorities_that_the_person_names(
    echoing, open_keyed, workspace, tmp_path, monkeypatch, variable, is_in_the_workspace
):
    """A command could add its own authority to a file in the workspace, so that one does not count."""
    bundle = (workspace if is_in_the_workspace else tmp_path) / "named.pem"
    bundle.write_text((tmp_path / "ca.pem").read_text())
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv(variable, str(bundle))
    with open_keyed(echoing.server_port) as box:
        said = box.run(f"{CURL} $URL/plain").stdout
    assert ("not trusted" in said) == is_in_the_workspace
    assert [headers["X-Key"] for _, headers in echoing.requests] == ([] if is_in_the_workspace else [TOKEN])


def test_a_damaged_authority_does_not_cost_the_others(certificate, tmp_path, monkeypatch):
    from sandbox._guardrails.trust import client_context

    monkeypatch.delenv("SSL_CERT_FILE")
    damaged = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    context = client_context(False, lambda: [damaged, (tmp_path / "ca.pem").read_bytes()])
    assert len(context.get_ca_certs()) == len(client_context(False, list).get_ca_certs()) + 1
