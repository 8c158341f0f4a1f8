"""Brings a container to run, and returns the stream to its supervisor: a new container, or a kept one."""

import os
import socket
import ssl
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import docker
import docker.errors

from ..._base.errors import BackendError, PolicyError
from .. import keeping, kit, runtime
from ..bridge import bridge
from ..plan import OTHER_FILESYSTEM, Found, Plan
from . import container, disk, kept
from .engine import DockerEngine, engine_errors, remove_container, require_answer
from .images import Image
from .saving import commit_as

NOT_OUR_FILES = (
    "The Docker engine does not see this machine's workspace. Point DOCKER_HOST (or the Docker context) at an engine "
    "on this machine; if this program runs in a container, mount the workspace there at the same path as on the host."
)


class Started(NamedTuple):
    container_id: str
    stream: socket.socket
    found: Found = "new"
    key: bytes = b""


def start_new(engine: DockerEngine, plan: Plan, config: dict[str, Any], name: str) -> Started:
    with engine_errors("create the container"):
        container_id = _create(engine, config, name)
    stream = None
    try:
        if plan.membership:
            with engine_errors("connect the container"):
                plan.membership.complete(container_id, config)
        stream = _attach_and_start(engine, container_id)
        if plan.membership:
            plan.membership.confirm()
        return Started(container_id, stream)
    except BaseException:
        if stream:
            stream.close()
        with suppress(BackendError):
            remove(engine, container_id)
        raise


def with_kept_image(engine: DockerEngine, plan: Plan, earlier: kept.Details | None) -> Plan:
    """A machine stays with its own disk, whatever has become of the policy's image."""
    assert plan.keep is not None
    if not plan.in_image:
        return plan
    image = earlier["Image"] if earlier else kept.carried_disk(engine, plan.keep.id)
    if image is None:
        return plan
    settings = plan.policy.container.model_copy(update={"image": image})
    return replace(plan, policy=plan.policy.model_copy(update={"container": settings}))


def start_kept(
    engine: DockerEngine, plan: Plan, config: dict[str, Any], image: Image, earlier: kept.Details | None
) -> Started:
    """Take the earlier container over, or start it again, or else make a new one with its disk."""
    assert plan.keep is not None
    found: Found = "new"
    if earlier:
        container_id = earlier["Id"]
        key = earlier["Config"]["Labels"][keeping.KEY_LABEL].encode()
        fits = kept.fits(engine, earlier, config)
        if fits and earlier["State"]["Running"]:
            return Started(container_id, _take_over(engine, plan, container_id, key), "running", key)

        kept.stop(engine, container_id)
        has_disk = plan.in_image
        if has_disk and container.has_own_kernel(engine, plan.policy):
            has_disk = kept.has_mark(engine, earlier)
        if fits and has_disk:
            return Started(container_id, _attach_and_start(engine, container_id), "stopped", key)
        if has_disk:
            with engine_errors("save the kept sandbox's disk"):
                commit_as(engine, container_id, image, kept.DISKS, plan.keep.id)
            config["Image"] = f"{kept.DISKS}:{plan.keep.id}"
        if has_disk or not plan.in_image:
            found = "stopped"
        remove(engine, container_id)
    elif plan.in_image and kept.carried_disk(engine, plan.keep.id):
        found = "stopped"
    started = start_new(engine, plan, config, keeping.container_name(plan.keep.id))
    return started._replace(found=found, key=config["Labels"][keeping.KEY_LABEL].encode())


def _take_over(engine: DockerEngine, plan: Plan, container_id: str, key: bytes) -> socket.socket:
    """A second attach would share its stream with the last owner's, so the supervisor is handed that of an exec."""
    command = keeping.takeover_command(kit.DIRECTORY if plan.in_image else runtime.DIRECTORY)
    with engine_errors("take the kept sandbox over"):
        execution = engine.api.exec_create(container_id, command, stdin=True, workdir="/")
        stream = _plain_socket(engine.api.exec_start(execution["Id"], socket=True))
        stream.sendall(key)
    return stream


def _create(engine: DockerEngine, config: dict[str, Any], name: str) -> str:
    try:
        created = engine.api.create_container_from_config(config, name)
    except docker.errors.APIError as error:
        explanation = str(error.explanation)
        if disk.drop_refused_quota(config, explanation):
            return _create(engine, config, name)
        if "bind source path does not exist" in explanation:
            raise BackendError(NOT_OUR_FILES, code=OTHER_FILESYSTEM) from None
        if "runtime" in explanation.lower():
            known = ", ".join(engine.info.get("Runtimes", ()))
            raise PolicyError(f"container.runtime: {explanation}. This engine has: {known}.") from None
        raise
    return str(created["Id"])


def _attach_and_start(engine: DockerEngine, container_id: str) -> socket.socket:
    """Returns the supervisor's stream."""
    stream = None
    try:
        with engine_errors("start the container"):
            # We attach first, and the supervisor says nothing until it is spoken to. So none of its
            # bytes can arrive together with the HTTP headers, and be lost in the client's buffer.
            stream = _attach(engine.api, container_id)
            engine.api.start(container_id)
    except BaseException:
        if stream:
            stream.close()
        raise
    return stream


def _attach(api: docker.APIClient, container_id: str) -> socket.socket:
    channels = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
    return _plain_socket(api.attach_socket(container_id, channels))


def _plain_socket(attached: Any) -> socket.socket:
    response = attached._response
    raw = getattr(attached, "_sock", attached)
    if isinstance(raw, socket.socket) and not isinstance(raw, ssl.SSLSocket):
        stream = socket.socket(fileno=os.dup(raw.fileno()))
        response.close()
        return stream

    # The link reads a plain descriptor, so any other kind of connection is copied to one.
    def close() -> None:
        raw.shutdown(socket.SHUT_RDWR)
        response.close()

    raw.settimeout(None)
    return bridge(lambda: raw.recv(1 << 16), raw.sendall, close)


def remove(engine: DockerEngine, container_id: str) -> None:
    require_answer(engine)
    with engine_errors("remove the container"):
        remove_container(engine.api, container_id)
