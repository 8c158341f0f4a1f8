"""The host's files and commands from which secrets come. Reading one blocks.

A source is only ever read. A login's refresh token works once, so using it here would sign the person
out of their own program. A token that has expired is for that program to renew.

No message quotes a value or a command's output, since notices reach the agent.
"""

import base64
import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from .._base.errors import PolicyError
from .._git.disk import Disk
from .._policy.model import SandboxPolicy
from .._policy.network import LEADING_VARIABLE, Secret, why_unusable
from .host_command import MAX_OUTPUT_BYTES, CommandFailed, Exposure, HostCommand

_EARLY_SECONDS = 60  # A value is replaced before it expires, since a request takes time and clocks differ.
# A command inside can cause any number of 401s, and must not keep the host busy with them.
_MAX_RUNS_A_MINUTE = 10
_EARLIEST_MILLISECONDS = 1e11  # As seconds this is the year 5138, and as milliseconds it is 1973.
_JSON_WEB_TOKEN = re.compile(r"[\w-]+\.(?P<claims>[\w-]+)\.[\w-]*", re.ASCII)


class _Unavailable(Exception):
    """The source gave no value. If it `is_gone`, as after signing out, the last value must not be used."""

    def __init__(self, reason: str, *, is_gone: bool = False) -> None:
        super().__init__(reason)
        self.is_gone = is_gone


class _Reading(NamedTuple):
    value: str
    expires: float | None  # In seconds since the epoch.


class SecretSource:
    """One secret's latest value. It outlives each supervisor."""

    def __init__(self, name: str, secret: Secret) -> None:
        self._name = name
        self._secret = secret
        self._reading: _Reading | None = None
        self._failure: str | None = None
        self._lock = threading.Lock()

    @property
    def value(self) -> str | None:
        reading = self._reading
        return reading.value if reading else None

    def is_due(self, *, was_refused: bool) -> bool:
        """Whether to read it again before the next request. This does not block."""
        raise NotImplementedError

    def _fetch(self, abandoned: threading.Event) -> bytes:
        raise NotImplementedError

    def read(self, abandoned: threading.Event) -> None:
        """A failure keeps the last value, since a program may be halfway through writing its file."""
        # A read that hangs, as on a network file system, may outlast whoever waited for it.
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._reading = _parse(self._fetch(abandoned), self._secret)
            self._failure = None
        except _Unavailable as error:
            self._failure = str(error)
            if error.is_gone:
                self._reading = None
        finally:
            self._lock.release()

    def problem(self, *, was_refused: bool) -> str | None:
        """What the operator should hear of, with its remedy. This does not block."""
        if self._failure is not None:
            what = f"could not be read: {self._failure}"
        elif self._expires_within(0):
            what = "has expired"
        elif was_refused:
            what = "was refused by its host (401)"
        else:
            return None
        remedy = self._secret.remedy or "Renew it on the host."
        problem = f"The secret {self._name} {what}. {remedy}"
        if self._secret.from_file:
            # As the policy writes it, so that the agent learns nothing of the host's variables or home.
            return f"{problem} Its file is {self._secret.from_file}."
        return problem

    def _expires_within(self, seconds: float) -> bool:
        reading = self._reading
        if reading is None or reading.expires is None:
            return False
        return reading.expires <= time.time() + seconds


class FileSource(SecretSource):
    def __init__(self, name: str, secret: Secret, path: str, exposure: Exposure) -> None:
        super().__init__(name, secret)
        self.path = path
        self._exposure = exposure

    def is_due(self, *, was_refused: bool) -> bool:
        """Reading a small file costs no more than asking whether it has changed, and misses no change."""
        return True

    def _fetch(self, abandoned: threading.Event) -> bytes:
        if not os.path.exists(self.path):
            raise _Unavailable("its file does not exist", is_gone=True)
        # The path may have become a link into the workspace, where a command would choose what is sent.
        if self._exposure.to_writing(self.path):
            raise _Unavailable("its file lies where commands can change it", is_gone=True)
        content = Disk().read(self.path, MAX_OUTPUT_BYTES)
        if content is None:
            raise _Unavailable("its file is not a readable, regular file of at most 1 MiB")
        return content


class CommandSource(SecretSource):
    def __init__(self, name: str, secret: Secret, exposure: Exposure, environ: Mapping[str, str]) -> None:
        super().__init__(name, secret)
        self._command = HostCommand(secret.from_command, exposure, environ)
        # The times of the latest runs. They are the wall clock's, which goes on while a laptop sleeps.
        self._runs: deque[float] = deque(maxlen=_MAX_RUNS_A_MINUTE)

    def is_due(self, *, was_refused: bool) -> bool:
        now = time.time()
        if len(self._runs) == _MAX_RUNS_A_MINUTE and 0 <= now - self._runs[0] < 60:
            return False
        if was_refused or self._failure is not None or self._expires_within(_EARLY_SECONDS):
            return True
        lifetime = self._secret.lifetime
        return lifetime is not None and now - self._runs[-1] >= lifetime

    def _fetch(self, abandoned: threading.Event) -> bytes:
        self._runs.append(time.time())
        try:
            return self._command.output(abandoned)
        except CommandFailed as error:
            raise _Unavailable(str(error)) from None


def open_sources(policy: SandboxPolicy, exposure: Exposure, environ: Mapping[str, str]) -> dict[str, SecretSource]:
    """Read each source for the first time. An optional one that gives no value is left out."""
    sources: dict[str, SecretSource] = {}
    for name, secret in policy.secrets.items():
        if not secret.has_source:
            continue
        source: SecretSource
        if secret.from_file:
            source = FileSource(name, secret, _expanded(secret.from_file, environ), exposure)
            if os.path.lexists(source.path):
                require_unreadable(name, source.path, exposure.to_reading)
        else:
            source = CommandSource(name, secret, exposure, environ)
        source.read(threading.Event())
        if source.value is not None:
            sources[name] = source
        elif not secret.optional:
            raise PolicyError(str(source.problem(was_refused=False)))
    return sources


def secret_files(policy: SandboxPolicy) -> dict[str, str]:
    """The real path of each file that a secret comes from, by the secret's name."""
    given = {name: secret.from_file for name, secret in policy.secrets.items() if secret.from_file}
    return {name: os.path.realpath(_expanded(path, os.environ)) for name, path in given.items()}


def require_unreadable(name: str, path: str, place_that_shows: Callable[[str], str | None]) -> None:
    place = place_that_shows(path)
    if place is not None:
        raise PolicyError(
            f"secrets.{name} comes from {path}, which commands could reach by way of {place}. "
            f'Move the file, or grant less. To do without an optional secret, set secrets.{name}.from_file = "".'
        )


def as_opened(policy: SandboxPolicy, sources: Mapping[str, SecretSource]) -> SandboxPolicy:
    """The policy without the secrets that `open_sources` left out, and with the home files of the others."""
    secrets = {}
    home_files: dict[str, str] = {}
    for name, secret in policy.secrets.items():
        if name in sources:
            home_files |= secret.home_files
        if name in sources or not secret.has_source:
            secrets[name] = secret
    filesystem = policy.filesystem.model_copy(update={"home_files": home_files | policy.filesystem.home_files})
    return policy.model_copy(update={"secrets": secrets, "filesystem": filesystem})


def _expanded(path: str, environ: Mapping[str, str]) -> str:
    found = LEADING_VARIABLE.match(path)
    if found is not None:
        start = environ.get(found["variable"]) or found["default"]
        path = start + path[found.end() :]
    return os.path.abspath(os.path.expanduser(path))


def _parse(content: bytes, secret: Secret) -> _Reading:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        raise _Unavailable("its source is not UTF-8, so save it as that") from None
    expires = None
    if secret.json_field is not None:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            raise _Unavailable("its source is not JSON") from None
        field = _field_of(document, secret.json_field)
        if not isinstance(field, str) or not field:
            raise _Unavailable(f"its source has no text at {secret.json_field}", is_gone=True)
        text = field
        if secret.expiry_field is not None:
            expires = _as_time(_field_of(document, secret.expiry_field))

    value = text.strip()
    if not value:
        raise _Unavailable("its source is empty")
    fault = why_unusable(value, goes_in_header=True)
    if fault is not None:
        raise _Unavailable(f"its value {fault}")
    if expires is None:
        expires = _expiry_of_web_token(value)
    return _Reading(value, expires)


def _field_of(document: object, dotted_names: str) -> object:
    for name in dotted_names.split("."):
        if not isinstance(document, dict):
            return None
        document = document.get(name)
    return document


def _as_time(given: object) -> float | None:
    """Seconds or milliseconds since the epoch, or ISO 8601. Anything else means that no expiry is known."""
    with suppress(ValueError, OverflowError):
        if isinstance(given, str):
            moment = datetime.fromisoformat(given)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if isinstance(given, int | float) and not isinstance(given, bool):
            return given / 1000 if given >= _EARLIEST_MILLISECONDS else float(given)
    return None


def _expiry_of_web_token(value: str) -> float | None:
    """The signature is not checked. The time only says when to read again, and what to tell the operator."""
    token = _JSON_WEB_TOKEN.fullmatch(value)
    if token is None:
        return None
    try:
        claims = json.loads(base64.urlsafe_b64decode(token["claims"] + "=="))
    except (ValueError, RecursionError):
        return None
    return _as_time(_field_of(claims, "exp"))
