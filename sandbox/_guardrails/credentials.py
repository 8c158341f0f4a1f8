"""Puts secrets into the requests for one host, in the places that the policy names. Nothing here does I/O."""

import base64
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from .._policy.network import Secret
from .reach import Headers
from .secrets import placeholder

_MAX_PLACE_CHARACTERS = 60


class Filled(NamedTuple):
    path: bytes  # with its query
    headers: Headers
    notices: list[str]  # of placeholders that went out as they were


def basic(user_and_password: str) -> bytes:
    return b"Basic " + base64.b64encode(user_and_password.encode())


class Credentials:
    def __init__(self, secrets: Mapping[str, Secret], values: Mapping[str, str]) -> None:
        self._secrets = secrets
        self.values = {name: values[name] for name in secrets}

    def headers(self) -> dict[bytes, bytes]:
        """The headers that carry these secrets, by lower-case name. Of two for one header, the first is sent."""
        headers: dict[bytes, bytes] = {}
        for name, secret in self._secrets.items():
            if secret.header is None:
                header, value = "authorization", basic(f"{secret.basic_user}:{self.values[name]}")
            else:
                header, _, template = secret.header.partition(":")
                value = template.strip().replace("{value}", self.values[name]).encode()
            headers.setdefault(header.lower().encode(), value)
        return headers

    def fill_in(self, path: bytes, headers: Headers) -> Filled:
        """With each value in the place of its placeholder.

        Only the named places get one, since a host may store or publish what it finds elsewhere.
        """
        notices = []
        for name, secret in self._secrets.items():
            if not secret.https:
                continue
            filling = _Filling(name, secret, self.values[name])
            path = filling.in_path(path)
            headers = filling.in_headers(headers)
            notices += filling.notices()
        return Filled(path, headers, notices)

    def notices_of_body(self, piece: bytes) -> list[str]:
        return [
            f"The placeholder of {name} was sent in a request's body, where the value is never put. For a program "
            f"that needs it there, the operator can give commands the value: leave only `from_env` in secrets.{name}."
            for name in self._secrets
            if placeholder(name).encode() in piece
        ]


class _Filling:
    """One secret in one request."""

    def __init__(self, name: str, secret: Secret, value: str) -> None:
        self._name = name
        self._secret = secret
        self._value = value
        self._placeholder = placeholder(name).encode()
        self._places = {place.lower() if place.startswith("header:") else place for place in secret.also_in}
        if secret.header is not None:
            self._places.add("header:" + secret.header.partition(":")[0].lower())
        self._missed: list[str] = []

    def in_path(self, path: bytes) -> bytes:
        escaped = quote(self._value, safe="").encode()
        path, mark, query = path.partition(b"?")
        parameters = []
        for parameter in query.split(b"&"):
            key, equals, value = parameter.partition(b"=")
            parameters.append(key + equals + self._replace(value, "query:" + key.decode("latin-1"), escaped))
        # A colon may stand in a path, and some hosts look for one inside their tokens.
        path = self._replace(path, "path", quote(self._value, safe=":").encode())
        return path + mark + b"&".join(parameters)

    def in_headers(self, headers: Headers) -> Headers:
        filled = []
        for key, value in headers:
            if key.lower() == b"authorization" and self._placeholder in _basic_pair(value):
                value = self._basic_with_value(_basic_pair(value))
            else:
                value = self._replace(value, "header:" + key.lower().decode("latin-1"), self._value.encode())
            filled.append((key, value))
        # git sends no password until it is asked, and would then ask the person.
        if self._secret.basic_user is not None and all(key.lower() != b"authorization" for key, _ in headers):
            filled.append((b"authorization", self._basic_with_value(b"")))
        return filled

    def notices(self) -> list[str]:
        return [
            f"The placeholder of {self._name} was sent as it is, in a place that does not get the value. "
            f'The operator can allow it with this line under [secrets.{self._name}]: also_in = ["{place}"]'
            for place in self._missed[:1]
        ]

    def _basic_with_value(self, pair: bytes) -> bytes:
        if self._secret.basic_user is not None:
            return basic(f"{self._secret.basic_user}:{self._value}")
        return b"Basic " + base64.b64encode(pair.replace(self._placeholder, self._value.encode()))

    def _replace(self, text: bytes, place: str, value: bytes) -> bytes:
        if place in self._places:
            return text.replace(self._placeholder, value)
        if self._placeholder in text:
            self._missed.append(place[:_MAX_PLACE_CHARACTERS])
        return text


def _basic_pair(authorization: bytes) -> bytes:
    """The `user:password` of Basic authentication, or nothing for another kind."""
    scheme, _, encoded = authorization.partition(b" ")
    if scheme.lower() != b"basic":
        return b""
    try:
        return base64.b64decode(encoded)
    except ValueError:
        return b""
