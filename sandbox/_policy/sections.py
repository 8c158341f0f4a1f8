"""The tables of a policy, and the kinds of value in them."""

import os
import re
import shlex
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from .._base.text import suggestion
from .._base.units import Duration, Size
from .gitignore import translate

# What git reads without complaint, but not as its writer meant.
_MISTAKEN_PATTERNS = {
    r"\\\w|\w\\[.*\\]": "has a backslash, which only escapes the next character; separate directories with '/'",
    r"(?<!\\)\{[^{}]*,[^{}]*\}": "has braces, which gitignore does not expand; write one pattern for each name",
    r"(?<!\\)\[[^\[\]]*[^\x00-\x7f]": "has a class that is not ASCII, which matches bytes; write one pattern a name",
    r"^!? ": "starts with a space; remove it, or write '[ ]' if the name does too",
}
_ACCOUNT = r"(?:[0-9]{1,9}|[A-Za-z_][A-Za-z0-9_.$-]{0,63})"  # A user or a group.
_TYPOGRAPHIC = r"(?:^|\s)[\u2010-\u2015\u2212\u2018\u201c\u201e]"


def _text(value: str) -> str:
    if "\0" in value:
        raise ValueError("contains a NUL character; remove it")
    return value


def _variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f"{name!r} is not a variable name; write the name alone, such as 'CI'")
    return name


def _host_path(path: object) -> object:
    if isinstance(path, os.PathLike):
        return os.fspath(path)
    if path == "":
        raise ValueError("is empty; name a path")
    return path


def _require_visible(rule: str) -> None:
    """Text that was copied from a page may look like a rule that it is not."""
    for character in rule:
        if not character.isprintable():
            name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
            raise ValueError(f"{rule!r} holds the invisible character {name}; remove it, or type a plain space")


def _pattern(pattern: str) -> str:
    remedy = "write one gitignore pattern, such as '*.pem' or '/secrets/'"
    try:
        line = translate(pattern)
    except ValueError as error:
        raise ValueError(f"{pattern!r} matches nothing, since {error}; {remedy}") from None
    if "\n" in pattern or line is None:
        raise ValueError(f"{pattern!r} matches nothing; {remedy}")
    if any(first > last for first, last in re.findall(r"(?<!\\)\[[^\]]*(\w)-(\w)", pattern)):
        raise ValueError(f"{pattern!r} has a range that matches nothing; put the lower end first, as in '[a-z]'")
    _require_visible(pattern)
    for mistake, message in _MISTAKEN_PATTERNS.items():
        if re.search(mistake, pattern):
            raise ValueError(f"{pattern!r} {message}")
    if {".", ".."} & set(pattern.lstrip("!").split("/")) or pattern.startswith("~/"):
        raise ValueError(f"{pattern!r} can never match; patterns start at the workspace root, as in '/config/key'")
    return pattern


def _prefix(prefix: str) -> str:
    _require_visible(prefix.replace("\t", " "))
    if re.search(_TYPOGRAPHIC, prefix):
        raise ValueError(f"{prefix!r} has a typographic dash or quote, which no command has; type a plain one")
    words = shlex.split(prefix)
    plain = words[1:] if words[:1] == [">"] else words  # ">" stands for a redirection that writes a file
    if not words or any("*" in word or word in ("|", "||", "&", "&&", ";", ">", "<") for word in plain):
        raise ValueError(f"{prefix!r} is no rule; write one command's first words with no wildcard, as in 'git push'")
    return prefix


def _home_path(path: str) -> str:
    if {"", ".", "..", "~"} & set(path.split("/")):
        raise ValueError(f"{path!r} is no path from the home; write one such as '.config/tool/settings.toml'")
    return path


def _key_path(key: str) -> str:
    if "" in key.split("."):
        raise ValueError(f"{key!r} is no key; join the names with dots, as in 'permissions.deny' or 'servers.*.url'")
    return key


def _settings_path(path: str) -> str:
    if not path.endswith((".json", ".jsonc", ".json*", ".toml", ".yml", ".yaml")):
        raise ValueError(f"{path!r} is of no known format; name a file that ends in .json, .jsonc, .toml or .yml")
    return path


def _workdir(path: str) -> str:
    top = os.path.normpath(path).split("/")[1:2]
    if not path.startswith("/") or top[0] in ("proc", "sys", "dev") or top[0].startswith(".sandbox"):
        raise ValueError(f"{path!r} cannot be the workspace; write the whole path of a directory, such as '/testbed'")
    return os.path.normpath(path)


def _enough_memory(size: int) -> int:
    if size < 32 << 20:
        raise ValueError(f'{size} bytes is too little to start in; write at least "32MiB"')
    return size


Text = Annotated[str, AfterValidator(_text)]
VariableName = Annotated[Text, AfterValidator(_variable_name)]
HostPath = Annotated[Text, BeforeValidator(_host_path)]
HomePath = Annotated[Text, AfterValidator(_home_path)]
KeyPaths = tuple[Annotated[Text, AfterValidator(_key_path)], ...]
Patterns = tuple[Annotated[Text, AfterValidator(_pattern)], ...]
Prefixes = tuple[Annotated[Text, AfterValidator(_prefix)], ...]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict | cls):
            raise ValueError(f"must be a table, with keys from {', '.join(cls.model_fields)}")
        if isinstance(data, dict) and (unknown := [str(key) for key in data if key not in cls.model_fields]):
            raise ValueError("\n".join(cls.unknown_key(key) for key in unknown))
        return data

    @classmethod
    def unknown_key(cls, key: str) -> str:
        return f"unknown key {key!r}; {suggestion(key, cls.model_fields)}"


class InstructionsFile(Section):
    sources: tuple[HomePath, ...] = Field(
        default=(), description="The first of these that your home has is taken; by default, the file of the same path"
    )
    imports: bool = Field(default=False, description="Take in the Markdown files that it names as @PATH")


class SettingsFile(Section):
    plain_keys: KeyPaths = Field(
        default=(), description="Keys that pass but for an obvious credential; '*' is any one name"
    )
    screened_keys: KeyPaths = Field(
        default=(), description="Keys of commands and addresses, which pass without what may be a credential"
    )
    rule_keys: KeyPaths = Field(
        default=(), description="Tables from patterns to decisions; an allow rule that may hold a credential stays out"
    )
    deny_keys: KeyPaths = Field(
        default=(), description="Lists of rules that deny or ask, as Tool(pattern); each is cut off before a credential"
    )
    reference_keys: KeyPaths = Field(default=(), description="Keys that pass only if they refer to a variable")
    file_keys: KeyPaths = Field(default=(), description="Keys that name Markdown files, which come with them")
    defaults: dict[str, JsonValue] = Field(default={}, description="Settings for where the file has none")
    fixed: dict[str, JsonValue] = Field(default={}, description="Settings that overrule yours; a list adds to yours")


class Setup(Section):
    from_host: bool = Field(default=True, description="If false, nothing of yours passes; the rest is still written")
    instructions: dict[HomePath, InstructionsFile] = Field(
        default={}, description="Files that get your instructions, and then a description of the sandbox"
    )
    settings: dict[Annotated[HomePath, AfterValidator(_settings_path)], SettingsFile] = Field(
        default={}, description="JSON, TOML and YAML files, of which the listed keys pass"
    )
    copied: tuple[HomePath, ...] = Field(default=(), description="Files and folders that are copied from your home")
    front_matter: dict[HomePath, tuple[Text, ...]] = Field(
        default={}, description="For a copied folder or a glob, the keys that pass at the head of its Markdown files"
    )
    rule_folders: tuple[HomePath, ...] = Field(
        default=(), description="Copied folders of .rules or .toml files, which are screened rule by rule"
    )
    caches: tuple[HomePath, ...] = Field(
        default=(), description="Globs: a folder is shown read-only, and a file is copied whenever yours changes"
    )
    local_caches: tuple[HomePath, ...] = Field(
        default=(), description="As caches, but not for a container, which lacks the programs that they were built with"
    )
    git_keys: KeyPaths = Field(default=(), description="Your git settings that pass, such as 'alias.*'")
    omitted: Patterns = Field(default=(), description="gitignore patterns, from the home, of what never passes")
    locations: dict[HomePath, Text] = Field(
        default={}, description="Where a path lies on the host if a variable is set, such as '$XDG_CONFIG_HOME'"
    )

    @property
    def all_caches(self) -> tuple[str, ...]:
        return (*self.caches, *self.local_caches)

    @property
    def is_empty(self) -> bool:
        return not (self.instructions or self.settings or self.copied or self.all_caches or self.git_keys)


class Filesystem(Section):
    workspace: Literal["shared", "private"] = Field(
        default="shared", description="'private' gives commands and tools a view, and the directory changes by `apply`"
    )
    overlay: bool = Field(default=True, description="A private view may be an overlay; if false, it is a copy")
    confine: bool = Field(default=True, description="Commands see the workspace, the system's programs and little else")
    readable: tuple[HostPath, ...] = Field(
        default=(), description="Further host paths that commands may read; it shows one that hidden_if_untracked hides"
    )
    writable: tuple[HostPath, ...] = Field(default=(), description="Further host paths that commands may change")
    protected: Patterns = Field(
        default=(), description="gitignore patterns nothing may change, beside the built-in ones"
    )
    unprotect: Patterns = Field(default=(), description="Built-in protections to lift")
    protection: Literal["restore", "prevent"] = Field(
        default="restore", description="'prevent' refuses a mechanism that can only restore existing files afterwards"
    )
    hidden: Patterns = Field(default=(), description="gitignore patterns nothing may read")
    hidden_if_untracked: Patterns = Field(
        default=(), description="As hidden, but a file git tracks is skipped with a warning"
    )
    home: Literal["temporary", "persistent"] = Field(
        default="temporary", description="'persistent' keeps one home for each project, in the state directory"
    )
    home_files: dict[HomePath, Text] = Field(default={}, description="Files to put in the home, by their path from it")
    setup: Setup = Field(
        default_factory=Setup.model_construct, description="What of your own home an agent finds in the sandbox's"
    )

    def __hash__(self) -> int:
        return hash((self.confine, self.readable, self.writable, self.protected, self.hidden))

    @model_validator(mode="after")
    def _check_home(self) -> Self:
        if not self.confine and (self.home == "persistent" or self.home_files):
            raise ValueError("without `confine`, commands use your own home; set confine = true, or leave `home` out")
        if not self.confine and self.workspace == "private":
            raise ValueError("without `confine`, commands could reach past a private view; set confine = true")
        return self


class Limits(Section):
    memory: Annotated[Size, AfterValidator(_enough_memory)] | None = Field(
        default=None, description="Memory for the whole sandbox"
    )
    cpus: float | None = Field(default=None, ge=0.01, description="Processor time, in cores")
    processes: int | None = Field(default=None, ge=8, description="Processes and threads alive at once")
    disk: Annotated[Size, Field(ge=1 << 20)] | None = Field(
        default=None, description="What a container may write beyond its image"
    )

    @property
    def of_cgroups(self) -> dict[str, float | None]:
        return {"memory": self.memory, "cpus": self.cpus, "processes": self.processes}


class Container(Section):
    image: Text | None = Field(default=None, min_length=1, description="Any Linux image with a shell")
    dockerfile: HostPath | None = Field(default=None, description="Build the image from this file")
    context: HostPath | None = Field(default=None, description="The folder that it copies from; by default its own")
    build_args: dict[VariableName, Text] = Field(default={}, description="Values for its ARG instructions")
    build_target: Text | None = Field(default=None, description="The stage to build; by default the last")
    build_network: Literal["auto", "open", "none"] = Field(
        default="auto", description="'auto' is open if the sandbox's network is open, and otherwise none"
    )
    compose: HostPath | None = Field(default=None, description="Start the services of this Compose file")
    service: Text | None = Field(default=None, description="The one that runs commands; else 'default' or 'main'")
    variables: dict[VariableName, Text] = Field(default={}, description="Values for ${NAME} in the Compose file")
    service_defaults: dict[str, JsonValue] = Field(
        default={}, description="Compose keys that `service` has unless the file sets them; the file may then lack it"
    )
    runtime: Text | None = Field(
        default=None, min_length=1, description="An OCI runtime or RuntimeClass, such as 'runsc'"
    )
    user: Annotated[str, BeforeValidator(lambda user: str(user) if type(user) is int else user)] | None = Field(
        default=None, description="USER or USER:GROUP, by name or number; else the workspace's owner, or the image's"
    )
    workdir: Annotated[Text, AfterValidator(_workdir)] | None = Field(
        default=None, description="Where commands see the workspace; with no host directory, the image's own"
    )
    bashrc: bool = Field(default=False, description="Commands get the variables that the image's ~/.bashrc exports")
    writable_root: bool = Field(
        default=False, description="Commands may change the container's own files, until it stops"
    )
    capabilities: tuple[Literal["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"], ...] = Field(
        default=(), description="Capabilities that a root user keeps, as package managers need"
    )
    machine: bool = Field(default=False, description="The image behaves as under `docker run`; see the preset")
    set_id: bool = Field(default=True, description="In a machine, set-id programs such as sudo can change the user")
    other_users: bool = Field(default=True, description="A caller may name another user for a command or a file")
    entrypoint: tuple[Text, ...] | None = Field(
        default=None, description="In place of the image's, which a machine runs at its start; [] for none"
    )
    command: Literal["image"] | tuple[Text, ...] | None = Field(
        default=None, description="What a machine's entrypoint runs in the background; 'image' is the image's CMD"
    )
    entrypoint_timeout: Duration = Field(
        default=60.0, description="How long a machine waits for its entrypoint to get to its command"
    )

    @model_validator(mode="before")
    @classmethod
    def _give_a_machine_its_disk(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("machine") is True:
            return {**data, "writable_root": True}
        return data

    @model_validator(mode="after")
    def _check_start_up(self) -> Self:
        if not self.machine and (self.entrypoint or self.command):
            raise ValueError('only a machine runs an entrypoint or a command; add extends = "machine"')
        if not self.machine and self.workdir and not self.workdir.strip("/"):
            raise ValueError("workdir '/' cannot be the workspace; write the path of a directory, such as '/testbed'")
        return self

    def __hash__(self) -> int:
        return hash((self.image, self.dockerfile, self.user, self.workdir))

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if sum(map(bool, (self.image, self.dockerfile, self.compose))) > 1:
            raise ValueError("image, dockerfile and compose each say what to run; keep one")
        if not self.dockerfile and (self.build_args or self.build_target or (self.context and not self.compose)):
            raise ValueError("context, build_args and build_target describe a build; set dockerfile too")
        if not self.compose and (self.service or self.variables):
            raise ValueError("service and variables belong to a Compose file; set compose too")
        if self.service_defaults and not self.service:
            raise ValueError("service_defaults are those of one service; set service too")
        if self.compose and not self.machine:
            raise ValueError('the services of a Compose file are machines; add extends = "machine"')
        return self

    @model_validator(mode="after")
    def _check_user(self) -> Self:
        if self.user is not None and not re.fullmatch(f"{_ACCOUNT}(:{_ACCOUNT})?", self.user):
            raise ValueError(f"user {self.user!r} is not understood; write a name, 'UID' or 'UID:GID'")
        if "SETUID" in self.capabilities and "KILL" not in self.capabilities:
            raise ValueError("with SETUID alone, another user's process would outlive its deadline; add 'KILL'")
        return self


class Commands(Section):
    allow: Prefixes = Field(default=(), description="If any is given, only commands that start with one of these run")
    deny: Prefixes = Field(default=(), description="Commands that never run")
    ask: Prefixes = Field(default=(), description="Commands that run once a person approves")
    agents: tuple[str, ...] = Field(
        default=("aider", "claude", "codex", "gemini", "opencode"),
        description="Names of programs whose own commands must be on the `allow` list too",
    )
