"""Puts secrets into the requests for one host, in the places that the policy names. It does no I/O.

A host may store or publish parts of a request, such as the title of an issue. A command that could
have a secret put anywhere could therefore read it back. So a placeholder elsewhere stays as it is.
"""

import base64
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from .._policy.network import Secret
from .responses import ResponseRedactor
from .secrets import placeholder
from .targets import Headers

_MAX_PLACE_CHARACTERS = 60  # The client chooses the name that a notice quotes.


class FilledRequest(NamedTuple):
    path: bytes  # with its query
    headers: Headers
    notices: list[str]  # about placeholders that are still in it


def basic_authorization(user_and_password: str) -> bytes:
    return b"Basic " + base64.b64encode(user_and_password.encode())


class Credentials:
    """The secrets of one host. `values` may have others too, and may change. A secret without a value is not sent."""

    def __init__(self, secrets: Mapping[str, Secret], values: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._all_values = values

    def current_values(self) -> dict[str, str]:
        return {name: self._all_values[name] for name in self._secrets if name in self._all_values}

    def new_response_redactor(self) -> ResponseRedactor:
        return ResponseRedactor(self._all_values, self._secrets.keys())

    def headers(self) -> dict[bytes, bytes]:
        """The headers that carry the secrets, by lower-case name. Of two with one name, the first wins."""
        headers: dict[bytes, bytes] = {}
        for name, secret_value in self.current_values().items():
            secret = self._secrets[name]
            if secret.header is None:
                header = "authorization"
                value = basic_authorization(f"{secret.basic_user}:{secret_value}")
            else:
                header, _, template = secret.header.partition(":")
                value = template.strip().replace("{value}", secret_value).encode()
            headers.setdefault(header.lower().encode(), value)
        return headers

    def fill_in(self, path: bytes, headers: Headers) -> FilledRequest:
        """Replace each placeholder that stands in one of its secret's places."""
        notices = []
        for name, value in self.current_values().items():
            secret = self._secrets[name]
            if not secret.https:
                continue  # Commands have no placeholder for it.
            substitution = _Substitution(name, secret, value)
            path = substitution.in_path_and_query(path)
            headers = substitution.in_headers(headers)
            notice = substitution.notice()
            if notice is not None:
                notices.append(notice)
        return FilledRequest(path, headers, notices)

    def notices_for_body(self, piece: bytes) -> list[str]:
        notices = []
        for name in self._secrets:
            if placeholder(name).encode() in piece:
                notices.append(
                    f"The placeholder of {name} was sent in a request's body, where the value is never put. "
                    "For a program that needs it there, the operator can give commands the value: "
                    f"leave only `from_env` in secrets.{name}."
                )
        return notices


def _allowed_places(secret: Secret) -> set[str]:
    """As `also_in` spells them. The names of headers are in lower case, since HTTP ignores theirs."""
    places = set()
    for place in secret.also_in:
        places.add(place.lower() if place.startswith("header:") else place)
    if secret.header is not None:
        header, _, _ = secret.header.partition(":")
        places.add(f"header:{header.lower()}")
    return places


class _Substitution:
    """Puts one secret into one request."""

    def __init__(self, name: str, secret: Secret, value: str) -> None:
        self._name = name
        self._basic_user = secret.basic_user
        self._value = value
        self._placeholder = placeholder(name).encode()
        self._allowed_places = _allowed_places(secret)
        self._first_refused_place: str | None = None

    def in_path_and_query(self, path_and_query: bytes) -> bytes:
        path, question_mark, query = path_and_query.partition(b"?")
        value_in_query = quote(self._value, safe="").encode()
        parameters = []
        for parameter in query.split(b"&"):
            name, equals_sign, text = parameter.partition(b"=")
            text = self._replace(text, "query:" + name.decode("latin-1"), value_in_query)
            parameters.append(name + equals_sign + text)
        # A colon may stand in a path, and some hosts look for one inside their tokens.
        value_in_path = quote(self._value, safe=":").encode()
        path = self._replace(path, "path", value_in_path)
        return path + question_mark + b"&".join(parameters)

    def in_headers(self, headers: Headers) -> Headers:
        filled = [(name, self._in_header(name.lower(), text)) for name, text in headers]
        # git sends no password until it is asked for one, and would then ask the person.
        if self._basic_user is not None:
            has_authorization = any(name.lower() == b"authorization" for name, _ in headers)
            if not has_authorization:
                filled.append((b"authorization", self._policys_basic_authorization()))
        return filled

    def notice(self) -> str | None:
        if self._first_refused_place is None:
            return None
        return (
            f"The placeholder of {self._name} was sent as it is, in a place that does not get the value. "
            f"The operator can allow it with this line under [secrets.{self._name}]: "
            f'also_in = ["{self._first_refused_place}"]'
        )

    def _in_header(self, name: bytes, text: bytes) -> bytes:
        if name == b"authorization":
            user_and_password = _decode_basic(text)
            if self._placeholder in user_and_password:
                return self._in_basic_authorization(user_and_password)
        return self._replace(text, "header:" + name.decode("latin-1"), self._value.encode())

    def _in_basic_authorization(self, user_and_password: bytes) -> bytes:
        if self._basic_user is not None:
            return self._policys_basic_authorization()
        filled = user_and_password.replace(self._placeholder, self._value.encode())
        return b"Basic " + base64.b64encode(filled)

    def _policys_basic_authorization(self) -> bytes:
        return basic_authorization(f"{self._basic_user}:{self._value}")

    def _replace(self, text: bytes, place: str, value: bytes) -> bytes:
        if place in self._allowed_places:
            return text.replace(self._placeholder, value)
        if self._first_refused_place is None and self._placeholder in text:
            self._first_refused_place = place[:_MAX_PLACE_CHARACTERS]
        return text


def _decode_basic(authorization: bytes) -> bytes:
    """The `user:password` of Basic authentication. It is empty for another scheme."""
    scheme, _, encoded = authorization.partition(b" ")
    if scheme.lower() != b"basic":
        return b""
    try:
        return base64.b64decode(encoded)
    except ValueError:
        return b""
