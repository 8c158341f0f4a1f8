"""What an image is built from, and reading the text files that say so."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from ..._base.errors import PolicyError, SandboxError
from ..._base.text import unix_lines, utf8_text
from ..._policy.sections import Container
from ..._workspace.resolver import READ, Root

_MAX_FILE_BYTES = 1 << 20


class Recipe(NamedTuple):
    dockerfile: str
    context: str
    arguments: Mapping[str, str]
    target: str | None = None
    text: str | None = None  # Set if a Compose file holds the instructions. `dockerfile` then names that file.

    @property
    def ignore_files(self) -> list[str]:
        """The first that exists applies."""
        return [f"{self.dockerfile}.dockerignore", os.path.join(self.context, ".dockerignore")]

    @property
    def files(self) -> list[str]:
        """Those that decide what a build does."""
        return [self.dockerfile, *self.ignore_files]


def recipe_of(container: Container) -> Recipe:
    assert container.dockerfile is not None
    dockerfile = os.path.abspath(os.path.expanduser(container.dockerfile))
    if os.path.isdir(dockerfile):
        dockerfile = os.path.join(dockerfile, "Dockerfile")
    context = os.path.abspath(os.path.expanduser(container.context or os.path.dirname(dockerfile)))
    return Recipe(dockerfile, context, container.build_args, container.build_target)


def read_text(path: str, folder: str) -> str:
    """A small text file. No link may lead out of `folder`, since an error could show what the file holds."""
    if not os.path.lexists(path):
        raise PolicyError(f"{path} does not exist. Correct the path.")
    try:
        with closing(Root(folder)) as root, root.locate(os.path.relpath(path, folder)) as location:
            fd = location.open(READ)
        with open(fd, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1) or b""
    except SandboxError:
        raise PolicyError(f"{path} is no file within {folder}. Replace the link by the file itself.") from None
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}. Name a text file that you can read.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise PolicyError(f"{path}: larger than 1 MiB. Name a text file.")
    try:
        return unix_lines(utf8_text(data))
    except ValueError as error:
        raise PolicyError(f"{path}: {error}. Save the file as UTF-8.") from None
