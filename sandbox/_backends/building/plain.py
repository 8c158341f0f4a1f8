"""Rewriting a Dockerfile so that every engine's builder reads it alike, and listing what it copies.

The archive that the builder gets has the context in a folder, beside the rewritten Dockerfile and the files that
here-documents make. So `COPY . /app` copies none of ours.
"""

import json
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .syntax import DockerfileError, Instruction, expand_document, expand_word, instructions, json_list, words

_UNCHANGED = {"CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER"}
_UNCHANGED |= {"STOPSIGNAL", "USER", "VOLUME", "WORKDIR"}
# Builders pass these to RUN with no ARG instruction.
_PROXY_ARGUMENTS = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")
_BUILD_IT_YOURSELF = "Do without it, or build the image yourself and name it in container.image."
_OFFLINE_LABEL = "LABEL workspace-sandbox.built-offline=true"
# A script with a #! line must be a file for the kernel to read that line.
_RUN_SCRIPT = 'f=$(mktemp) && printf %s "$0" >"$f" && chmod +x "$f" && "$f"; s=$?; rm -f "$f"; exit $s'

FindImage = Callable[[str], dict[str, Any]]  # Gives what `docker image inspect` shows.


class Source(NamedTuple):
    """What a COPY or an ADD takes from the context."""

    pattern: str
    mode: int | None  # Of --chmod.


@dataclass
class PlainDockerfile:
    steps: list[tuple[str, Instruction]] = field(default_factory=list)  # Each line, and what it was made from.
    arguments: dict[str, str] = field(default_factory=dict)  # Those that it declares and that were given.
    sources: list[Source] = field(default_factory=list)
    documents: dict[str, tuple[str, int]] = field(default_factory=dict)  # Text and mode, by the path in the archive.
    downloads: bool = False  # An ADD has the engine fetch an address.

    @property
    def text(self) -> str:
        return "".join(line + "\n" for line, _ in self.steps)

    def mark_as_offline(self) -> None:
        """A step such as `apt-get update` succeeds with no network, and leaves something else than with one.

        A label at the start of each stage keeps the two apart, in the image's name and in the engine's cache of steps.
        """
        steps = []
        for line, instruction in self.steps:
            steps.append((line, instruction))
            if instruction.keyword == "FROM":
                steps.append((_OFFLINE_LABEL, instruction))
        self.steps = steps


@dataclass
class _Stage:
    environment: dict[str, str]
    shell: list[str]
    arguments: dict[str, str] = field(default_factory=dict)
    triggers: list[str] = field(default_factory=list)  # Its ONBUILD instructions.

    @property
    def variables(self) -> dict[str, str]:
        return self.arguments | self.environment


def folder_for(mode: int | None) -> str:
    """Where the archive has the context. Each mode of --chmod has a copy of its own."""
    return "context" if mode is None else f"context-{mode:o}"


def rewrite(
    text: str, arguments: Mapping[str, str], target: str | None, architecture: str, find_image: FindImage
) -> PlainDockerfile:
    """Raises `ValueError`, which names the line."""
    rewriter = _Rewriter(arguments, architecture, find_image)
    wanted = target.lower() if target else None
    for instruction in instructions(text):
        if instruction.keyword == "FROM" and wanted in rewriter.stages:
            break
        try:
            line = rewriter.rewrite(instruction)
        except (ValueError, RecursionError) as error:
            raise DockerfileError(instruction.line, str(error)) from None
        if line:
            rewriter.result.steps.append((line, instruction))
    if not rewriter.result.steps:
        raise ValueError("it has no FROM instruction. Name a Dockerfile.")
    if wanted and wanted not in rewriter.stages:
        raise ValueError(f"it has no stage named {target!r}. Correct the build's target.")
    return rewriter.result


class _Rewriter:
    def __init__(self, arguments: Mapping[str, str], architecture: str, find_image: FindImage) -> None:
        self._given = arguments
        self._find_image = find_image
        self.result = PlainDockerfile()
        self.result.arguments = {name: value for name, value in arguments.items() if name.lower() in _PROXY_ARGUMENTS}
        self.stages: dict[str, _Stage] = {}  # Those that have a name.
        # The arguments that come before the first FROM. BuildKit has these from the start.
        self._global = _Stage({}, [])
        for side in ("BUILD", "TARGET"):
            platform = {"OS": "linux", "ARCH": architecture, "PLATFORM": f"linux/{architecture}"}
            self._global.arguments |= {side + name: value for name, value in platform.items()}
        self._stage = self._global

    def rewrite(self, instruction: Instruction) -> str | None:
        keyword = instruction.keyword
        if keyword == "FROM":
            return self._from(instruction)
        if keyword == "ARG":
            return self._argument(instruction)
        if self._stage is self._global:
            raise ValueError("a Dockerfile begins with FROM. Name a Dockerfile, or add that instruction.")
        if keyword == "RUN":
            return self._run(instruction)
        if keyword in ("COPY", "ADD"):
            return self._copy(instruction)
        if keyword == "ENV":
            self._note_environment(instruction.arguments)
        elif keyword == "SHELL":
            self._stage.shell = json_list(instruction.arguments) or self._stage.shell
        elif keyword == "ONBUILD":
            self._stage.triggers.append(instruction.arguments)
        elif keyword not in _UNCHANGED:
            raise ValueError(f"{keyword[:40]!r} is no instruction. Does the line before it lack a backslash?")
        return f"{keyword} {instruction.arguments}"

    def _from(self, instruction: Instruction) -> str:
        flags = _flags(instruction, ("platform",), self._global.variables)
        parts = words(instruction.arguments)
        has_name = len(parts) == 3 and parts[1].upper() == "AS"
        if not has_name and len(parts) != 1:
            raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME.")
        base = expand_word(parts[0], self._global.variables)
        if not base:
            raise ValueError(f"{parts[0]} is empty. Give it a value in container.build_args.")

        if earlier := self.stages.get(base.lower()):
            base = base.lower()
            _require_plain_triggers(base, earlier.triggers)
            self._stage = _Stage(dict(earlier.environment), earlier.shell)
        elif base == "scratch":
            self._stage = _Stage({}, ["/bin/sh", "-c"])
        else:
            details = self._find_image(base)
            self._stage = _stage_on(base, details, flags.get("platform"))
            base = _plain_id(details)
        if not has_name:
            return f"FROM {base}"
        self.stages[parts[2].lower()] = self._stage
        return f"FROM {base} AS {parts[2].lower()}"

    def _argument(self, instruction: Instruction) -> str | None:
        """Each gets its value here, since builders differ in what they know beforehand."""
        declared = []
        for word in words(instruction.arguments):
            name, has_default, default = word.partition("=")
            if name in self._given:
                self._stage.arguments[name] = self.result.arguments[name] = self._given[name]
            elif has_default:
                self._stage.arguments[name] = expand_word(default, self._stage.variables)
            elif name in self._global.arguments:
                self._stage.arguments[name] = self._global.arguments[name]

            if name in self._stage.arguments and name not in self._given:
                value = re.sub(r'(["$\\])', r"\\\1", self._stage.arguments[name])
                declared.append(f'{name}="{value}"')
            else:
                declared.append(name)
        if self._stage is self._global:
            return None
        return "ARG " + " ".join(declared)

    def _note_environment(self, arguments: str) -> None:
        variables = self._stage.variables
        parts = words(arguments)
        if parts and "=" not in parts[0]:
            parts = [f"{parts[0]}={arguments.removeprefix(parts[0]).strip()}"]
        for part in parts:
            name, _, value = part.partition("=")
            self._stage.environment[name] = expand_word(value, variables)

    def _run(self, instruction: Instruction) -> str:
        for flag in instruction.flags:
            # A cache only saves time, so the step is run without it.
            is_cache = flag.startswith("--mount=") and "type=cache" in re.split("[=,]", flag, maxsplit=1)[1].split(",")
            if not (is_cache and "from=" not in flag) and flag != "--network=default":
                raise ValueError(f"RUN {flag} is not supported. {_BUILD_IT_YOURSELF}")
        documents = instruction.documents
        if not documents:
            return f"RUN {instruction.arguments}"

        if "".join(instruction.arguments.split()) != documents[0].word:
            bodies = "".join(f"{document.text}{document.name}\n" for document in documents)
            command = [*self._stage.shell, f"{instruction.arguments}\n{bodies}"]
        elif documents[0].text.startswith("#!"):
            command = ["/bin/sh", "-c", _RUN_SCRIPT, documents[0].text]
        else:
            command = [*self._stage.shell, documents[0].text]
        return f"RUN {json.dumps(command)}"

    def _copy(self, instruction: Instruction) -> str:
        variables = self._stage.variables
        known = ("chown", "chmod", "link", "from") if instruction.keyword == "COPY" else ("chown", "chmod", "link")
        flags = _flags(instruction, known, variables)
        paths = json_list(instruction.arguments) or words(re.sub(r"(<<-?)\s+", r"\1", instruction.arguments))
        if len(paths) < 2:
            raise ValueError(f"write {instruction.keyword} SOURCE DESTINATION.")
        *sources, destination = paths
        mode = _mode(flags.get("chmod"))

        kept = []
        if "chown" in flags:
            kept.append(f"--chown={flags['chown']}")
        if "from" in flags:
            if mode is not None:
                raise ValueError("--chmod with --from is not supported. Follow the COPY with RUN chmod.")
            kept.append(f"--from={self._stage_or_image(flags['from'])}")
        else:
            sources = [self._source(source, instruction, mode) for source in sources]
        return " ".join([instruction.keyword, *kept, json.dumps([*sources, destination])])

    def _stage_or_image(self, name: str) -> str:
        if name.isdecimal() or name.lower() in self.stages:
            return name.lower()
        return _plain_id(self._find_image(name))

    def _source(self, word: str, instruction: Instruction, mode: int | None) -> str:
        """What the builder is to copy in place of this word."""
        variables = self._stage.variables
        for document in instruction.documents:
            if document.word == word:
                path = f"documents/{len(self.result.documents)}/{posixpath.basename(document.name)}"
                text = expand_document(document.text, variables) if document.expands else document.text
                self.result.documents[path] = (text, 0o644 if mode is None else mode)
                return path

        source = expand_word(word, variables)
        if instruction.keyword == "ADD" and re.match(r"\w+://|git@", source):
            if mode is not None or not source.startswith("http") or re.search(r"\.git(#.*)?$", source):
                raise ValueError(f"ADD of a repository, or of an address with --chmod, fails. {_BUILD_IT_YOURSELF}")
            self.result.downloads = True
            return word
        # As in BuildKit, ".." stops at the top of the context.
        pattern = posixpath.normpath("/" + source.lstrip("/")).lstrip("/")
        self.result.sources.append(Source(pattern, mode))
        # The builder expands the word once more.
        return re.sub(r"""(["'$\\])""", r"\\\1", f"{folder_for(mode)}/{pattern}")


def _flags(instruction: Instruction, known: tuple[str, ...], variables: Mapping[str, str]) -> dict[str, str]:
    flags = {}
    for flag in instruction.flags:
        name, _, value = flag.removeprefix("--").partition("=")
        if name not in known:
            raise ValueError(f"{instruction.keyword} --{name} is not supported. {_BUILD_IT_YOURSELF}")
        flags[name] = expand_word(value, variables)
        if re.search(r"\s", flags[name]):
            raise ValueError(f"the value of --{name} has white space in it. Remove that.")
    return flags


def _mode(given: str | None) -> int | None:
    if given is None:
        return None
    if not re.fullmatch("0?[0-7]{3,4}", given):
        raise ValueError(f"--chmod={given} is not supported. Write the mode as a number, such as 755.")
    return int(given, 8)


def _plain_id(details: dict[str, Any]) -> str:
    """By its id, a base is the very one that was hashed, and no engine looks for a newer one."""
    return str(details["Id"]).removeprefix("sha256:")


def _require_plain_triggers(base: str, triggers: list[str]) -> None:
    """The builder runs these unseen by us. An ADD or a flag could give a build the network that it is not to have."""
    for trigger in triggers:
        keyword, *rest = trigger.upper().split() or [""]
        has_flag = bool(rest) and rest[0].startswith("--")
        if has_flag or keyword not in {*_UNCHANGED, "ARG", "ENV", "RUN", "SHELL"}:
            raise ValueError(f"{base} has ONBUILD {trigger[:60]}, which is not supported. {_BUILD_IT_YOURSELF}")


def _stage_on(name: str, details: dict[str, Any], platform: str | None) -> _Stage:
    config = details.get("Config") or {}
    found = f"{details.get('Os')}/{details.get('Architecture')}"
    if platform and not f"{platform.replace('x86_64', 'amd64')}/".startswith(f"{found}/"):
        raise ValueError(f"{name} is for {found} here. Fetch it with `docker pull --platform {platform}`.")
    _require_plain_triggers(name, config.get("OnBuild") or [])
    assignments = (assignment.partition("=") for assignment in config.get("Env") or ())
    return _Stage({name: value for name, _, value in assignments}, config.get("Shell") or ["/bin/sh", "-c"])
