"""Images made by hand, as OCI layouts, so that a layer can hold whatever a test needs."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
from functools import cache
from pathlib import Path

from sandbox import SandboxPolicy
from sandbox._base.places import state_root

_MEDIA = "application/vnd.oci.image"


def entry(name, kind=tarfile.REGTYPE, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.type = kind
    member.size = len(content)
    member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def file(name, content="", **fields):
    return entry(name, content=content.encode(), **fields)


def directory(name, **fields):
    return entry(name, tarfile.DIRTYPE, **fields)


def link(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=str(target))


def layer(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@cache
def busybox():
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return layer(
        entry("bin/busybox", content=Path("/bin/busybox").read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1500:1500::/home/app:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1500:\n"),
        directory("tmp", mode=0o1777),
        directory("root", mode=0o700),
        directory("home/app", uid=1500, gid=1500, mode=0o700),
        file("home/app/own", "app's\n", uid=1500, gid=1500, mode=0o600),
    )


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def image(folder, *layers, base=True, description=None, **settings):
    """Returns its name. `settings` are those of `docker image inspect`, and `description` overrides the rest."""
    layers = [busybox(), *layers] if base else layers
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind, content):
        (folder / "blobs" / digest(content).replace(":", "/")).write_bytes(content)
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": digest(content), "size": len(content)}

    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [digest(each) for each in layers]},
        **(description or {}),
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA}.manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in layers],
    }
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", json.dumps(manifest).encode())]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}"


def default(name, **changes):
    return SandboxPolicy(backend="local", container={"image": name}).replace(**changes)


def machine(name, **changes):
    policy = SandboxPolicy(extends="machine", backend="local", container={"image": name})
    return policy.replace(**changes)


def stored(kind):
    """The names of the store's layers, records or work folders, without our own programs."""
    names = (path.name for path in state_root().glob(f"images/{kind}/*"))
    return sorted(name for name in names if not name.startswith("bundle-"))
