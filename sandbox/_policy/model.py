"""`SandboxPolicy`: what must be true of a sandbox."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    ValidationError,
    model_validator,
)

from .._base.errors import PolicyError, RequestError
from .._base.units import Duration, Size, parse_duration
from . import files
from .denials import allowing
from .destinations import parse_destination
from .grants import Gpus, KeyName
from .kubernetes import Kubernetes
from .network import Entries, ProxyAddress, Secret
from .sections import (
    Commands,
    Container,
    Filesystem,
    HostPath,
    Limits,
    Section,
    Text,
    VariableName,
)

_BASH_TIMEOUT, _MAX_TIMEOUT = 120.0, 600.0


class ContainerLimits(NamedTuple):
    memory: int
    cpus: float
    processes: int


_CONTAINER_DEFAULTS = ContainerLimits(2 << 30, 2.0, 1024)
_MACHINE_DEFAULTS = ContainerLimits(4 << 30, 2.0, 4096)


def _redaction_pattern(pattern: str) -> str:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        matches_nothing = re2.compile(pattern, options).search("")
    except re2.error as error:
        raise ValueError(f"{pattern!r} is not an RE2 pattern ({error.args[0].decode()}); correct it") from None
    if matches_nothing:
        raise ValueError(f"{pattern!r} matches the empty text; make it match at least one character")
    return pattern


_Network = Annotated[
    Annotated[Literal["none", "open"], Tag("[word]")] | Annotated[Entries, Tag("[list]")],
    Discriminator(lambda value: "[list]" if isinstance(value, list | tuple) else "[word]"),
]


class SandboxPolicy(Section):
    """What commands and file tools may do. The fields are the keys of a policy file."""

    version: Literal[1] = Field(default=1, description="The version of this file format")
    backend: Literal["auto", "local", "docker", "kubernetes"] = Field(default="auto", description="Where commands run")
    mechanism: Literal["auto", "bubblewrap", "landlock"] = Field(
        default="auto", description="What confines local commands"
    )
    read_only: bool = Field(default=False, description="Nothing changes the workspace")
    allow_bash: bool | None = Field(default=None, description="Whether any command runs; unset means 'not read_only'")
    allow_jobs: bool = Field(default=False, description="Offer the model background jobs")
    bash_timeout: Duration = Field(default=_BASH_TIMEOUT, description="The deadline of a call that names none")
    max_timeout: Duration = Field(default=_MAX_TIMEOUT, description="The most a model or a remote caller may ask for")
    max_output_bytes: Size = Field(
        default=1 << 20, description="Per stream: head and tail are kept, the rest is counted"
    )
    waiting_shell: bool = Field(default=True, description="Start the next command's shell ahead of time")
    inherit_env: bool = Field(default=False, description="Pass on the host's whole environment")
    inherit_settings: bool = Field(
        default=False, description="Pass on your git identity and your registries and authorities, without credentials"
    )
    env_allowlist: tuple[VariableName, ...] = Field(
        default=("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TERM", "USER", "SHELL", "TZ"),
        description="Host variables to pass on",
    )
    env: dict[VariableName, Text] = Field(default={}, description="Variables to set outright")
    network: _Network = Field(default="none", description="'none', 'open', or the destinations to allow")
    upstream_proxy: ProxyAddress | None = Field(
        default=None, description="An HTTP proxy that allowed connections go on through"
    )
    ssh_agent: tuple[KeyName, ...] = Field(
        default=(), description="Keys of your ssh agent to lend, each by its fingerprint, .pub file or comment"
    )
    gpus: Gpus = Field(default=(), description="'all', or the indexes of the GPUs that commands may use")
    redact: tuple[Annotated[str, AfterValidator(_redaction_pattern)], ...] = Field(
        default=(), description="RE2 patterns to redact, beside the secrets"
    )
    audit_log: HostPath | None = Field(default=None, description="The file that records every call")
    checkpoints: int = Field(
        default=0,
        ge=0,
        le=1000,
        description="Checkpoint a shared workspace at opening and every five minutes, and keep this many of each",
    )
    # A table that is left out has nothing to check. Calling its class would build its validator a second time.
    filesystem: Filesystem = Field(default_factory=Filesystem.model_construct)
    limits: Limits = Field(default_factory=Limits.model_construct)
    container: Container = Field(default_factory=Container.model_construct)
    kubernetes: Kubernetes = Field(default_factory=Kubernetes.model_construct)
    commands: Commands = Field(default_factory=Commands.model_construct)
    secrets: dict[VariableName, Secret] = Field(default={}, description="Values that are delivered and redacted")

    _sources: tuple[Path, ...] = PrivateAttr(())

    if TYPE_CHECKING:  # tables may be given as dictionaries, and durations and sizes as text

        def __init__(self, **settings: Any) -> None: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML or JSON policy file."""
        return cls._checked({"extends": Path(path)}, os.fspath(path))

    @classmethod
    def preset(cls, name: str) -> Self:
        """A shipped policy: `default`, `trusted`, `read-only`, `ci`, `untrusted`, `dev`, `hosted` and others."""
        return cls._checked({"extends": files.require_preset(name)}, name)

    @classmethod
    def find(cls, file_or_preset: str) -> Self:
        """What `--policy` names. A preset wins over a file of its name, which the workspace could supply."""
        return cls.preset(file_or_preset) if files.is_preset_name(file_or_preset) else cls.load(file_or_preset)

    def replace(self, **changes: Any) -> Self:
        """A checked copy with `changes` laid over it, by the rules of `extends`."""
        changed = self._checked(files.merge(self.model_dump(exclude_defaults=True), changes), "policy")
        changed._sources += self._sources
        return changed

    @property
    def container_limits(self) -> ContainerLimits:
        """The memory, cpus and processes that a container gets: those of `limits`, and defaults for the others."""
        defaults = _MACHINE_DEFAULTS if self.container.machine else _CONTAINER_DEFAULTS
        named = self.limits
        return ContainerLimits(
            named.memory or defaults.memory, named.cpus or defaults.cpus, named.processes or defaults.processes
        )

    def to_toml(self) -> str:
        """Every setting, as a policy file."""
        import tomli_w

        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))

    def __eq__(self, other: object) -> bool:
        # The files that a policy came from are no part of what it says.
        return isinstance(other, SandboxPolicy) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash((self.backend, self.network, self.filesystem, self.limits, self.container, self.commands))

    @classmethod
    def unknown_key(cls, key: str) -> str:
        tables = ("filesystem", Filesystem), ("limits", Limits), ("container", Container), ("kubernetes", Kubernetes)
        for table, section in tables:
            if key in section.model_fields:
                return f"unknown key {key!r}; it belongs under [{table}]"
        return super().unknown_key(key)

    @classmethod
    def _checked(cls, data: dict[str, Any], origin: str) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError:
            raise PolicyError("\n".join(files.mistakes(cls, data, origin))) from None

    @model_validator(mode="wrap")
    @classmethod
    def _inherit(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return validate(data)
        layers = files.layers(data)
        merged = files.flatten(layers)
        # A deadline that was named moves the one that was not, so that the pair stays in order.
        try:
            if "bash_timeout" in merged:
                merged.setdefault("max_timeout", max(_MAX_TIMEOUT, parse_duration(merged["bash_timeout"])))
            elif "max_timeout" in merged and (most := parse_duration(merged["max_timeout"])) > 0:
                merged["bash_timeout"] = min(_BASH_TIMEOUT, most)
        except ValueError:
            pass  # reported below, under its key
        policy = validate(merged)
        policy._sources = tuple(layer.file for layer in layers if layer.file)
        return policy

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if self.max_timeout < self.bash_timeout:
            raise ValueError("max_timeout is below bash_timeout; raise the one or lower the other")
        allowed = allowing(self.network) if isinstance(self.network, tuple) else []
        for name, secret in self.secrets.items():
            for entry in secret.hosts:
                host = parse_destination(entry).host
                if host == "*":
                    raise ValueError(f"secrets.{name}.hosts would send the secret anywhere; name the hosts")
                if not any(host == each.host or (isinstance(host, str) and each.names(host)) for each in allowed):
                    raise ValueError(f'secrets.{name} needs its host on an allow-list; set network = ["{entry}", …]')
        return self


def runs_commands(policy: SandboxPolicy) -> bool:
    return not policy.read_only if policy.allow_bash is None else policy.allow_bash


def builds_with_network(policy: SandboxPolicy) -> bool:
    """An engine cannot hold a build to a list, so one gets either all of the engine's network or none."""
    if policy.container.build_network == "auto":
        return policy.network == "open"
    return policy.container.build_network == "open"


def without_credentials(policy: SandboxPolicy) -> SandboxPolicy:
    """For showing and recording."""
    proxy = policy.upstream_proxy
    return policy.model_copy(update={"upstream_proxy": proxy and re.sub("//.*@", "//", proxy)})


def source_files(policy: SandboxPolicy) -> tuple[Path, ...]:
    return policy._sources


def policy_from(given: "SandboxPolicy | str | os.PathLike[str] | None") -> SandboxPolicy:
    """What the public functions take: a policy, a preset's name, a file, or None for the default."""
    if given is None:
        return SandboxPolicy.model_construct()  # With no setting to check, the validator need not be built.
    if isinstance(given, SandboxPolicy):
        return given
    if not isinstance(given, str | os.PathLike):
        raise RequestError("`policy` is a SandboxPolicy, a preset's name or a file.")
    return SandboxPolicy.find(given) if isinstance(given, str) else SandboxPolicy.load(given)


def file_schema() -> dict[str, Any]:
    """The JSON Schema of a policy file."""
    schema = SandboxPolicy.model_json_schema()
    schema["properties"] |= {
        "extends": {"type": "string", "description": "A preset, or another policy file relative to this one"},
        "$schema": {"type": "string"},
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
