"""A machine's image with one more layer: an account for the policy's user, its home, and a way to root.

None of the image's programs runs while the layer is made. The way to root is a set-id program, so it works only in a
container that honours those (`container.set_id`).
"""

import hashlib
import io
import re
import tarfile
import threading
from typing import NamedTuple

import docker
import docker.errors

from ..._base.errors import PolicyError
from ..._base.places import shipped
from ..._policy.sections import Container
from .engine import engine_errors
from .images import Details, Image, base_image, find_image, read_file, temporary_container
from .owners import cleared_owner_labels

_REPOSITORY = "workspace-sandbox-machine"
_LAYER_VERSION = 3  # It is part of the tag. Raise it when this file puts something else in the layer.
_UID_LABEL = "workspace-sandbox.uid"
_FIRST_ID = 1000
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_GIT_IDENTITY = b"[user]\n\tname = Sandbox\n\temail = sandbox@example.invalid\n"
# Without these variables, `sudo apt-get` would not find the allow-list's proxy.
_SUDOERS = """Defaults !fqdn
Defaults env_keep += "*_proxy *_PROXY PIP_* SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS"
#{uid} ALL=(ALL:ALL) NOPASSWD:ALL
"""
# E2B's SDKs run each command in a login shell, and Debian's /etc/profile replaces the PATH that it was given.
_KEEP_PATH = b"""if [ -n "$BASH" ]; then
  while IFS= read -r -d '' _variable; do
    case $_variable in PATH=*) PATH=${_variable#PATH=} ;; esac
  done 2>/dev/null </proc/self/environ
  unset _variable
fi
"""
_lock = threading.Lock()


class MachineImage(NamedTuple):
    """An image that is ready to be a machine of the server."""

    name: str
    size: int  # Bytes, with all its layers.
    uid: int  # Of the user who runs commands.
    workdir: str


class _Account(NamedTuple):
    uid: int
    gid: int
    home: str


class _Layer:
    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._archive = tarfile.TarFile(fileobj=self._buffer, mode="w")

    def add(self, path: str, content: bytes | None, mode: int, uid: int = 0, gid: int = 0) -> None:
        """With no content it is a directory."""
        member = tarfile.TarInfo(path.lstrip("/"))
        member.mode, member.uid, member.gid = mode, uid, gid
        if content is None:
            member.type = tarfile.DIRTYPE
        member.size = len(content or b"")
        self._archive.addfile(member, io.BytesIO(content or b""))

    def packed(self) -> bytes:
        self._archive.close()
        return self._buffer.getvalue()


def image_with_account(api: docker.APIClient, policy: Container) -> MachineImage:
    base = base_image(api, policy, lambda _: None)
    config = base.get("Config") or {}
    if volumes := config.get("Volumes"):
        raise PolicyError(
            f"The image has the VOLUME {min(volumes)}, which is no part of a machine's disk: it would be neither "
            "counted nor saved. Use an image that has none."
        )
    user = (policy.user or config.get("User") or "root").partition(":")[0]
    sudo = (shipped("images") / "sudo.sh").read_bytes()
    tag = hashlib.sha256(f"{base['Id']} {user} {_LAYER_VERSION} ".encode() + sudo).hexdigest()[:24]
    name = f"{_REPOSITORY}:{tag}"
    with _lock, engine_errors(f"prepare the image {policy.image or 'default'}"):
        found = find_image(api, name)
        if found is None:
            _add_layer(api, base, tag, user, sudo)
            found = dict(api.inspect_image(name))
    return MachineImage(
        name, found["Size"], int(found["Config"]["Labels"][_UID_LABEL]), config.get("WorkingDir") or "/"
    )


def _add_layer(api: docker.APIClient, base: Details, tag: str, user: str, sudo: bytes) -> None:
    config, layer = base.get("Config") or {}, _Layer()
    # The engine copies the container's entrypoint into the image, so it must be the image's own.
    entrypoint = config.get("Entrypoint") or []
    with temporary_container(api, base["Id"], entrypoint, command=config.get("Cmd") or ["/bin/sh"]) as container_id:

        def read(path: str) -> bytes:
            return read_file(api, container_id, path)

        passwd = read("/etc/passwd")
        account = _existing(passwd, user)
        if account is None:
            shell = "/bin/bash" if read("/bin/bash") else "/bin/sh"
            account = _add_account(layer, user, passwd, read("/etc/group"), shell)
        if not read("/etc/gitconfig"):
            layer.add("/etc/gitconfig", _GIT_IDENTITY, 0o644)
        layer.add("/etc/profile.d/00-sandbox-path.sh", _KEEP_PATH, 0o644)
        layer.add("/usr/local/bin/sudo", sudo, 0o755)
        layer.add("/etc/sudoers.d/sandbox", _SUDOERS.format(uid=account.uid).encode(), 0o440)
        if setpriv := read("/usr/bin/setpriv"):
            layer.add("/usr/local/libexec/sandbox-setpriv", setpriv, 0o4750, gid=account.gid)
        # Podman would give every file to the container's user. The client's `put_archive` cannot say otherwise.
        url = f"{api.base_url}/v{api.api_version}/containers/{container_id}/archive"
        api.put(url, params={"path": "/", "copyUIDGID": "false"}, data=layer.packed()).raise_for_status()

        variables = Image("", config, {}).variables
        if account.uid:
            variables["PATH"] = f"{account.home}/.local/bin:{variables.get('PATH', _DEFAULT_PATH)}"
        settings = {
            "Env": [f"{name}={value}" for name, value in variables.items()],
            "Labels": cleared_owner_labels() | {_UID_LABEL: str(account.uid)},
        }
        api.commit(container_id, _REPOSITORY, tag, conf=settings)


def _rows(content: bytes) -> list[list[str]]:
    rows = [line.split(":") for line in content.decode(errors="replace").splitlines()]
    return [row for row in rows if len(row) > 2 and row[2].isdecimal()]


def _existing(passwd: bytes, user: str) -> _Account | None:
    column = 2 if user.isdecimal() else 0
    for row in _rows(passwd):
        if row[column] == user and len(row) > 5 and row[3].isdecimal():
            return _Account(int(row[2]), int(row[3]), row[5])
    return None


def _add_account(layer: _Layer, user: str, passwd: bytes, group: bytes, shell: str) -> _Account:
    taken = {int(row[2]) for row in (*_rows(passwd), *_rows(group))}
    if user == "root" or re.fullmatch("0+", user):
        name, number = "root", 0
    elif user.isdecimal():
        name, number = f"user{user}", int(user)
    else:
        name, number = user, min(set(range(_FIRST_ID, _FIRST_ID + len(taken) + 1)) - taken)
    home = f"/home/{name}" if number else "/root"
    if number and _existing(passwd, "0") is None:  # Callers ask for root by name.
        passwd = _with_line(passwd, f"root:*:0:0::/root:{shell}")
    # With `*` for the password, PAM asks for no line in /etc/shadow.
    layer.add("/etc/passwd", _with_line(passwd, f"{name}:*:{number}:{number}::{home}:{shell}"), 0o644)
    layer.add("/etc/group", _with_line(group, f"{name}:x:{number}:"), 0o644)
    layer.add(home, None, 0o755, number, number)
    return _Account(number, number, home)


def _with_line(content: bytes, line: str) -> bytes:
    return b"".join(each + b"\n" for each in [*content.splitlines(), line.encode()])
