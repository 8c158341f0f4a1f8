"""The package registries that the user has chosen on the host, in files for the sandbox's home.

Only the keys named here pass, and addresses lose their credentials. Everything here blocks.
"""

import configparser
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import tomli_w

from .._base.text import unix_lines
from .._git.disk import Disk
from .addresses import addresses_in, without_credentials

_WEB_HOST = re.compile(r"""https?://([^/\s,|"'<]+)""", re.IGNORECASE)
_GO_VARIABLES = ("GOPROXY", "GOSUMDB", "GONOSUMDB", "GOPRIVATE", "GONOPROXY", "GOTOOLCHAIN")
_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_UV_KEYS = {"index-url", "extra-index-url", "index", "name", "url", "default", "explicit"}
_CARGO_KEYS = {"replace-with", "registry", "index"}


@dataclass
class Registries:
    files: dict[str, str] = field(default_factory=dict)  # by the path from the home
    variables: dict[str, str] = field(default_factory=dict)
    hosts: dict[str, list[str]] = field(default_factory=dict)  # for each tool
    problems: list[str] = field(default_factory=list)


def users_registries(is_trusted: Callable[[str], bool], environ: Mapping[str, str] = os.environ) -> Registries:
    """`is_trusted` says of a file that no command could have chosen what is there."""
    home, found = os.path.expanduser("~"), Registries()
    config = environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    pip_files = ["/etc/pip.conf", "/etc/xdg/pip/pip.conf", f"{home}/.pip/pip.conf", f"{config}/pip/pip.conf"]
    tools: list[tuple[str, Callable[[list[str], Mapping[str, str]], str], str, list[str]]] = [
        ("npm", _npm, ".npmrc", ["/etc/npmrc", environ.get("NPM_CONFIG_USERCONFIG") or f"{home}/.npmrc"]),
        ("pip", _pip, ".config/pip/pip.conf", [*pip_files, environ.get("PIP_CONFIG_FILE", "")]),
        ("uv", _uv, ".config/uv/uv.toml", ["/etc/uv/uv.toml", f"{config}/uv/uv.toml"]),
        ("cargo", _cargo, ".cargo/config.toml", [f"{environ.get('CARGO_HOME') or f'{home}/.cargo'}/config.toml"]),
        ("go", _go, ".config/go/env", [f"{config}/go/env"]),
        ("maven", _maven, ".m2/settings.xml", [f"{home}/.m2/settings.xml"]),
    ]
    for tool, convert, name, paths in tools:
        texts = dict(_texts(filter(is_trusted, paths)))
        try:
            text = convert(list(texts.values()), environ)
        except (ValueError, AttributeError, RecursionError, configparser.Error, ElementTree.ParseError):
            # The parser's own words may quote a token.
            found.problems.append(f"{' or '.join(texts)} is not valid, so {tool} does not get your registry. Mend it.")
            continue
        if text:
            found.files[name], found.hosts[tool] = text, _WEB_HOST.findall(text)
    for name in filter(environ.get, _UV_VARIABLES):  # they overrule a project's own settings, as a file does not
        found.variables[name] = without_credentials(environ[name])
        found.hosts.setdefault("uv", []).extend(_WEB_HOST.findall(found.variables[name]))
    return found


def _texts(paths: Iterator[str]) -> Iterator[tuple[str, str]]:
    for path in paths:
        if data := Disk().read(path):
            yield path, unix_lines(data.decode("utf-8-sig", "replace"))  # a guess would end up in the sandbox's copy


def _web_addresses(value: str) -> list[str]:
    return [each for each in addresses_in(without_credentials(value)) if _WEB_HOST.match(each)]


def _assignments(texts: list[str]) -> dict[str, str]:
    pairs = (line.partition("=") for text in texts for line in text.splitlines())
    return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}


def _npm(texts: list[str], environ: Mapping[str, str]) -> str:
    chosen = [f"registry={value}" for name, value in environ.items() if name.lower() == "npm_config_registry"]
    settings = _assignments([*texts, *chosen]).items()
    return "".join(
        f"{key}={urls[0]}\n"
        for key, value in settings
        if re.fullmatch(r"(@[\w.-]+:)?registry", key) and (urls := _web_addresses(value))
    )


def _pip(texts: list[str], environ: Mapping[str, str]) -> str:
    parser = configparser.RawConfigParser(strict=False)
    for text in texts:
        parser.read_string(text)
    settings = {
        key.replace("_", "-"): value
        for part in ("global", "install")
        if part in parser
        for key, value in parser[part].items()
    }
    lines = []
    for key in ("index-url", "extra-index-url"):
        value = environ.get(f"PIP_{key.upper().replace('-', '_')}") or settings.get(key, "")
        if urls := _web_addresses(value):
            lines.append(f"{key} = {' '.join(urls)}\n")
    if hosts := environ.get("PIP_TRUSTED_HOST") or settings.get("trusted-host"):
        lines.append(f"trusted-host = {' '.join(hosts.split())}\n")
    return "".join(["[global]\n", *lines]) if lines else ""


def _only(value: Any, keys: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _only(each, keys) for key, each in value.items() if key in keys}
    if isinstance(value, list):
        return [_only(each, keys) for each in value]
    return without_credentials(value) if isinstance(value, str) else value


def _uv(texts: list[str], environ: Mapping[str, str]) -> str:
    return tomli_w.dumps(_only(tomllib.loads(texts[-1]), _UV_KEYS)) if texts else ""


def _cargo(texts: list[str], environ: Mapping[str, str]) -> str:
    settings = tomllib.loads("".join(texts))
    tables = ((table, settings[table]) for table in ("source", "registries") if table in settings)
    return tomli_w.dumps(
        {table: {name: _only(each, _CARGO_KEYS) for name, each in named.items()} for table, named in tables}
    )


def _go(texts: list[str], environ: Mapping[str, str]) -> str:
    settings = {**_assignments(texts), **environ}
    return "".join(f"{name}={without_credentials(settings[name])}\n" for name in _GO_VARIABLES if settings.get(name))


def _maven(texts: list[str], environ: Mapping[str, str]) -> str:
    settings = ElementTree.Element("settings")
    mirrors = ElementTree.SubElement(settings, "mirrors")
    for mirror in ElementTree.fromstring(texts[0].strip()).findall("{*}mirrors/{*}mirror") if texts else ():
        copy = ElementTree.SubElement(mirrors, "mirror")
        for name in ("id", "mirrorOf", "url"):
            value = mirror.findtext(f"{{*}}{name}", "").strip()
            ElementTree.SubElement(copy, name).text = without_credentials(value)
    return ElementTree.tostring(settings, encoding="unicode") + "\n" if len(mirrors) else ""
