"""The settings that lend commands something of the host's: ssh keys and GPUs."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

_FINGERPRINT = re.compile(r"SHA256:[A-Za-z0-9+/]{43}")


def is_fingerprint(key_name: str) -> bool:
    return key_name.startswith("SHA256:")


def is_public_key_file(key_name: str) -> bool:
    return key_name.endswith(".pub")


def _check_key_name(name: str) -> str:
    if not name or not name.isprintable():
        raise ValueError("does not name a key; write its fingerprint, its .pub file or its comment")
    if is_fingerprint(name) and not _FINGERPRINT.fullmatch(name):
        raise ValueError(f"{name!r} is not a whole fingerprint; copy one from `ssh-add -l`")
    # A relative path could lead into the workspace, where a command would choose the key.
    if is_public_key_file(name) and not name.startswith(("/", "~/")):
        raise ValueError(f"{name!r} is relative; write the whole path, such as '~/.ssh/id_ed25519.pub'")
    return name


def _check_indexes(indexes: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(indexes)) != len(indexes):
        raise ValueError("names a GPU twice; give each index once")
    return indexes


def _check_word(given: object) -> object:
    if given != "all":
        raise ValueError('must be "all", or a list of indexes such as [0]')
    return given


KeyName = Annotated[str, AfterValidator(_check_key_name)]
_Indexes = Annotated[tuple[Annotated[int, Field(ge=0, strict=True)], ...], AfterValidator(_check_indexes)]
Gpus = Annotated[
    Annotated[Literal["all"], BeforeValidator(_check_word), Tag("[word]")] | Annotated[_Indexes, Tag("[list]")],
    Discriminator(lambda value: "[list]" if isinstance(value, list | tuple) else "[word]"),
]
