"""The settings of a policy that concern the network: destinations, a proxy and secrets."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from .destinations import parse_destination
from .sections import Section, VariableName


def _destination(entry: str) -> str:
    parse_destination(entry)
    return entry


def _proxy_address(url: str) -> str:
    # No message quotes the address, which may hold a password.
    found = re.fullmatch(r"http://(?:[^/?#\[\]\s]*@)?([^/?#@*\s]+)/?", url)
    try:
        parse_destination(found[1] if found else "")
        urlsplit(url).port  # noqa: B018 (the proxy reads the address so, and this raises where it could not)
    except ValueError:
        raise ValueError(
            "is not the address of a proxy; write it as 'http://proxy.example.com:3128', "
            "and percent-encode any of '/?#[]' in a password"
        ) from None
    return url


def _place(place: str) -> str:
    if not re.fullmatch(r"path|query:[\w.~-]+|header:[\w-]+", place, re.ASCII):
        raise ValueError(f"{place!r} is no place in a request; write 'query:NAME', 'header:NAME' or 'path'")
    return place


Destinations = tuple[Annotated[str, AfterValidator(_destination)], ...]
ProxyAddress = Annotated[str, AfterValidator(_proxy_address)]


class Secret(Section):
    from_env: VariableName = Field(description="The host's environment variable that holds the value")
    hosts: Destinations = Field(
        default=(), description="Hosts whose requests get the secret; without any it is a variable"
    )
    header: str | None = Field(default=None, description="The header to add, such as 'Authorization: Bearer {value}'")
    basic_user: str | None = Field(default=None, description="Send Basic authentication with this user name instead")
    tools_only: bool = Field(default=False, description="Only custom tools that declare the secret get it")
    https: bool = Field(default=False, description="The proxy ends TLS for `hosts`, and commands see a placeholder")
    also_in: tuple[Annotated[str, AfterValidator(_place)], ...] = Field(
        default=(), description="Further places where the placeholder is filled in: 'query:NAME', 'header:NAME', 'path'"
    )
    optional: bool = Field(default=False, description="If `from_env` is unset or empty, do without the secret")
    url_from_env: VariableName | None = Field(
        default=None, description="A host variable whose URL, if it is set, is allowed and takes the place of `hosts`"
    )

    @model_validator(mode="after")
    def _check_delivery(self) -> Self:
        ways = [way for way in (self.header, self.basic_user) if way is not None]
        if len(ways) != (1 if self.hosts else 0):
            raise ValueError("give `hosts` together with exactly one of `header` and `basic_user`, or none of them")
        if (self.https and not self.hosts) or (self.url_from_env and not self.https):
            raise ValueError("`https` needs `hosts`, and `url_from_env` needs `https = true`")
        if self.also_in and not self.https:
            raise ValueError("`also_in` needs `https = true`, which gives commands the placeholder")
        if self.tools_only and self.hosts:
            raise ValueError("a `tools_only` secret is sent to no host; remove `hosts` or `tools_only`")
        if self.header is not None and not re.fullmatch(r"[A-Za-z0-9_-]+:[ -~]*\{value\}[ -~]*", self.header):
            raise ValueError("write `header` as a name and a value, such as 'Authorization: Bearer {value}'")
        return self
