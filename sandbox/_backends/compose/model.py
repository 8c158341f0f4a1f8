"""What a Compose file may hold. Any other key is refused by its name. Short forms become long ones here."""

import posixpath
import re
import shlex
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, IPvAnyAddress, model_validator

from ..._policy.sections import Text, VariableName

HOST_GATEWAY = "host-gateway"  # The engine puts its own host's address in place of this.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT_OF_TIME = r"(\d{1,9}(?:\.\d+)?)(ns|us|ms|s|m|h)"
# A machine has these anyway.
_Capability = Literal[
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE",
    "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
]  # fmt: skip


def _seconds(value: Any) -> float:
    if not isinstance(value, str) or not re.fullmatch(f"0|({_AMOUNT_OF_TIME})+", value):
        raise ValueError("is no duration. Write one such as 30s or 1m30s")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_AMOUNT_OF_TIME, value))


def _bytes(value: Any) -> int:
    """To Docker, "gb" is a power of 1024 too."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)i?b?", str(value).lower())
    if found is None:
        raise ValueError("is no size. Write one such as 512m or 2g")
    return int(float(found[1]) * 1024 ** ("", "k", "m", "g", "t").index(found[2]))


def _path_inside(path: str) -> str:
    normal = posixpath.normpath("/" + path.lstrip("/"))
    top = normal.split("/")[1]
    is_ours = top in ("", "proc", "sys", "dev") or top.startswith(".sandbox")
    if not path.startswith("/") or (is_ours and normal != "/dev/shm"):
        raise ValueError(f"nothing can be mounted at {path!r}. Write a whole path outside /proc, /sys and /dev")
    return normal


def _from_text(convert: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _from_list(convert: Callable[[str], tuple[str, Any]]) -> BeforeValidator:
    """For a table that may also be written as a list."""

    def as_table(value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return dict(map(convert, value))
        return value

    return BeforeValidator(as_table)


def _assignment(item: str) -> tuple[str, str | None]:
    name, has_value, value = item.partition("=")
    return name, value if has_value else None


def _host_entry(item: str) -> tuple[str, str]:
    name, _, address = item.partition("=" if "=" in item else ":")
    return name, address


def _address(text: str) -> str:
    return text if text == HOST_GATEWAY else str(IPv4Address(text))


def _short_mount(text: str) -> dict[str, Any]:
    parts = text.split(":")
    if len(parts) == 1:
        return {"type": "volume", "target": text}
    source, target, *rest = parts
    options = set(",".join(rest).split(",")) - {""}
    if unknown := options - {"ro", "rw", "z", "Z", "cached", "delegated", "consistent", "nocopy"}:
        raise ValueError(f"the option {min(unknown)!r} is not allowed in a sandbox. Remove it")
    if not source:
        raise ValueError(f"{text!r} has no source. If a variable names that, set it in container.variables")
    kind = "bind" if source[0] in "./~" else "volume"
    settings = {"read_only": "ro" in options, "volume": {"nocopy": "nocopy" in options}}
    return {"type": kind, "source": source, "target": target, **settings}


def _short_tmpfs(text: str) -> dict[str, Any]:
    target, _, options = text.partition(":")
    flags = ("", "rw", "exec", "noexec", "nosuid", "nodev")
    given = [option for option in options.split(",") if option not in flags]
    return {"type": "tmpfs", "target": target, "tmpfs": dict(map(_assignment, given))}


Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}$")]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Bytes = Annotated[int, BeforeValidator(_bytes)]
Cores = Annotated[float, Field(ge=0)]
Words = Annotated[list[Text], _from_text(shlex.split)]
Assignments = Annotated[dict[VariableName, Text | None], _from_list(_assignment)]
_AS_A_LIST = _from_text(lambda text: [text])
_BY_NAME = _from_list(lambda name: (name, None))


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()  # These keys pass, and have no effect.

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_keys(cls, data: Any) -> Any:
        if data is None:
            return {}
        if not isinstance(data, dict):
            raise ValueError("must be a mapping of keys to values")
        known = {*cls.ignored, *(field.alias or name for name, field in cls.model_fields.items())}
        if others := [str(key)[:60] for key in data if key not in known and not str(key).startswith("x-")]:
            raise ValueError(f"{', '.join(others)}: not allowed in a sandbox. Remove that")
        return {key: value for key, value in data.items() if value is not None}


class Build(_Table):
    ignored = ("cache_from", "labels", "no_cache", "platforms", "pull", "tags")
    context: Text = "."
    dockerfile: Text = "Dockerfile"
    dockerfile_inline: Text | None = None
    args: Assignments = {}
    target: Text | None = None


class HealthCheck(_Table):
    ignored = ("start_interval",)
    test: Annotated[list[Text], _from_text(lambda text: ["CMD-SHELL", text])] = []
    interval: Seconds = 0
    timeout: Seconds = 0
    start_period: Seconds = 0
    retries: int = Field(default=0, ge=0)
    disable: bool = False


class Dependency(_Table):
    ignored = ("restart",)
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = "service_started"
    required: bool = True


class _VolumeOptions(_Table):
    nocopy: bool = False


class _BindOptions(_Table):
    ignored = ("create_host_path", "selinux")


class _TmpfsOptions(_Table):
    size: Bytes | None = None
    mode: Annotated[str, Field(pattern=r"^0?[0-7]{3,4}$")] = "1777"


class Mount(_Table):
    ignored = ("consistency",)
    type: Literal["volume", "bind", "tmpfs"]
    source: Text = ""
    target: Annotated[Text, AfterValidator(_path_inside)]
    read_only: bool = False
    volume: _VolumeOptions = Field(default_factory=_VolumeOptions)
    bind: _BindOptions = Field(default_factory=_BindOptions)
    tmpfs: _TmpfsOptions = Field(default_factory=_TmpfsOptions)


class EnvFile(_Table):
    path: Text
    required: bool = True


class Attachment(_Table):
    ignored = ("priority",)
    aliases: list[Name] = []


class _Limits(_Table):
    memory: Bytes | None = None
    cpus: Cores | None = None
    pids: int | None = None


class _Reservations(_Table):
    ignored = ("memory", "cpus")
    devices: list[dict[str, Any]] = []  # Any entry stands for the policy's GPUs.


class _Resources(_Table):
    limits: _Limits = Field(default_factory=_Limits)
    reservations: _Reservations = Field(default_factory=_Reservations)


class _Deploy(_Table):
    ignored = ("labels", "restart_policy")
    replicas: Literal["1"] = "1"
    resources: _Resources = Field(default_factory=_Resources)


class Service(_Table):
    ignored = (
        *("expose", "init", "labels", "logging", "mem_reservation", "memswap_limit", "platform", "ports"),
        *("pull_policy", "restart", "stdin_open", "stop_grace_period", "stop_signal", "tty"),
    )
    image: Text = ""
    build: Annotated[Build, _from_text(lambda context: {"context": context})] | None = None
    entrypoint: Words | None = None
    command: Words | None = None
    user: Text = ""
    working_dir: Text = ""
    environment: Assignments = {}
    env_file: Annotated[list[Annotated[EnvFile, _from_text(lambda path: {"path": path})]], _AS_A_LIST] = []
    depends_on: Annotated[dict[Name, Dependency], _BY_NAME] = {}
    healthcheck: HealthCheck = Field(default_factory=HealthCheck)
    profiles: list[Text] = []
    is_default: bool = Field(default=False, alias="x-default")  # Inspect marks the agent's service so.

    hostname: Name | None = None
    container_name: Annotated[Name | None, _from_text(lambda name: name or None)] = None
    links: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+(:[A-Za-z0-9_.-]+)?$")]] = []
    networks: Annotated[dict[Name, Attachment], _BY_NAME] = {}
    network_mode: Literal["none", "bridge"] | None = None
    dns: Annotated[list[IPvAnyAddress], _AS_A_LIST] = []
    extra_hosts: Annotated[dict[Name, Annotated[str, AfterValidator(_address)]], _from_list(_host_entry)] = {}

    volumes: list[Annotated[Mount, _from_text(_short_mount)]] = []
    tmpfs: Annotated[list[Annotated[Mount, _from_text(_short_tmpfs)]], _AS_A_LIST] = []

    mem_limit: Bytes | None = None
    cpus: Cores | None = None
    pids_limit: int | None = None
    shm_size: Bytes | None = None
    deploy: _Deploy = Field(default_factory=_Deploy)

    runtime: Text | None = None
    privileged: Literal["false"] = "false"
    cap_add: list[_Capability] = []
    security_opt: list[Literal["no-new-privileges", "no-new-privileges:true", "no-new-privileges=true"]] = []


class Network(_Table):
    ignored = ("attachable", "labels", "name")
    driver: Literal["bridge"] = "bridge"
    internal: bool = False


class Volume(_Table):
    ignored = ("labels", "name")
    driver: Literal["local"] = "local"


class Include(_Table):
    path: Text


class ComposeFile(_Table):
    ignored = ("name", "version")
    include: list[Annotated[Include, _from_text(lambda path: {"path": path})]] = []
    services: dict[Name, Service] = {}
    networks: dict[Name, Network] = {}
    volumes: dict[Name, Volume] = {}
