import base64
import json
import shlex
import string
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox._base.errors import PolicyError
from sandbox._guardrails.redaction import Redactor
from sandbox._guardrails.secrets import load_secrets
from sandbox._policy.model import SandboxPolicy

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
TOKEN = "made/up+token?>>~with space"
secrets = st.text(string.ascii_letters + string.digits + "/+?~ é%", min_size=8, max_size=90).filter(
    lambda s: s == s.strip()
)


def streamed(redactor, data, size, **options):
    stream = redactor.stream(**options)
    return b"".join(stream.feed(data[start : start + size]) for start in range(0, len(data), size)) + stream.flush()


@seeded
@given(
    secrets, st.binary(max_size=9), st.binary(max_size=9), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode])
)
def test_base64_is_found_at_every_alignment(secret, before, after, encode):
    redactor, data = Redactor({"T": secret}), encode(before + secret.encode() + after)
    left = streamed(redactor, data, 1)
    assert left == redactor.text(data.decode()).encode()
    assert len(left.replace(b"[REDACTED:T]", b"")) <= (len(before) + len(after)) * 4 // 3 + 6


@seeded
@given(secrets, st.sampled_from([str, quote, quote_plus, lambda s: quote(s, safe=""), lambda s: json.dumps(s)[1:-1]]))
def test_each_spelling_is_replaced_whole(secret, spell):
    assert streamed(Redactor({"T": secret}), f"<{spell(secret)}>".encode(), 1) == b"<[REDACTED:T]>"


@seeded
@given(
    st.dictionaries(st.sampled_from(["A", "ab"]), st.text("abE", min_size=1, max_size=5), max_size=2),
    st.lists(st.sampled_from(["c+d", "[A-Z]{3}", "^d"]), max_size=2),
    st.lists(st.sampled_from([*"abcdE\n é", "[REDACTED:pattern]"]), max_size=40).map("".join),
    st.integers(1, 7),
)
def test_chunks_make_no_difference(values, patterns, text, size):
    redactor = Redactor(values, patterns)
    assert streamed(redactor, text.encode(), size) == redactor.text(text).encode()


@seeded
@given(
    st.dictionaries(st.sampled_from(["A", "ab"]), st.text("abE", min_size=1, max_size=5), min_size=1),
    st.lists(st.sampled_from(["c+d", "[A-Z]{3}", r"c\S+"]), max_size=2),
    st.text("abcdE\n ", max_size=40),
)
def test_nothing_is_left_and_a_second_pass_changes_nothing(values, patterns, text):
    redactor = Redactor(values, patterns)
    once = redactor.text(text)
    assert redactor.text(once) == once
    for name in (*values, "pattern"):
        once = once.replace(f"[REDACTED:{name}]", "|")
    assert not any(secret in once for secret in values.values())


def test_only_a_possible_secret_is_held_back():
    stream = Redactor({"T": TOKEN}).stream()
    assert stream.feed(b"$ \xff\x00") == b"$ \xff\x00"
    assert stream.feed(b"so made/") == b"so "
    assert stream.feed(b"down.") == b"made/down."
    assert (stream.feed(b" made/up"), stream.flush()) == (b" ", b"made/up")


def test_a_terminal_does_not_wait_for_the_end_of_a_line():
    redactor = Redactor({}, ["key-[0-9]+"])
    assert redactor.stream().feed(b"key-12 $ ") == b""
    assert redactor.stream(interactive=True).feed(b"key-12 $ ") == b"[REDACTED:pattern] $ "


@pytest.mark.parametrize("size", [97, 4096, 65536])
def test_an_endless_line_is_released_with_its_matches_whole(size):
    redactor, data = Redactor({}, ["key-[0-9]{300}"]), (b"." * 501 + b"key-" + b"7" * 300) * 200
    assert streamed(redactor, data, size) == (b"." * 501 + b"[REDACTED:pattern]") * 200
    assert len(redactor.stream().feed(b"." * 100_000)) > 80_000


def test_numbered_lines_of_a_key_and_wrapped_base64_are_redacted():
    key = "\n".join(["{", "first-long-line-of-a-key", "second-long-line-of-a-key", "}"])
    redactor = Redactor({"K": key, "L": "long-token-" * 9})
    assert redactor.text("1\t{\r\n2\tfirst-long-line-of-a-key\r\n") == "1\t{\r\n2\t[REDACTED:K]\r\n"
    assert redactor.text(base64.encodebytes(b"long-token-" * 9).decode()) == "[REDACTED:L]\n"


def test_values_keep_their_shape():
    redactor = Redactor({"T": TOKEN})
    assert redactor.value({TOKEN: [1, None, f"\ud800{TOKEN}"]}) == {"[REDACTED:T]": [1, None, "\ud800[REDACTED:T]"]}
    assert redactor and Redactor({}, ["a"]) and not Redactor({}, [])


SENT = SandboxPolicy(network=["a.test"], secrets={"T": {"from_env": "V", "hosts": ["a.test"], "basic_user": "me"}})


@pytest.mark.parametrize("value", [None, "", " \n", "one\r\nX-Two: 2", "café", "\udcff", "x" * 70_000], ids=range(7))
def test_an_unusable_secret_is_named_but_not_quoted(value):
    with pytest.raises(PolicyError, match=r"secrets\.T comes from the variable V") as caught:
        load_secrets(SENT, {} if value is None else {"V": value})
    assert not (value and value.strip()) or value not in str(caught.value)


def test_a_line_ending_is_dropped_from_a_header_but_kept_in_a_variable():
    assert load_secrets(SENT, {"V": "token\r\n"}) == {"T": "token"}
    assert load_secrets(SandboxPolicy(secrets={"T": {"from_env": "V"}}), {"V": "a\nb\n"}) == {"T": "a\nb\n"}


def test_a_secret_with_a_quote_is_found_in_a_quoted_command():
    secret = "made-up'secret-98765"
    traced = subprocess.run(["bash", "-xc", ': "$0"', secret], capture_output=True, text=True).stderr
    for text in (shlex.join(["ls", secret]), traced):
        assert "98765" in text and "98765" not in Redactor({"T": secret}).text(text)
