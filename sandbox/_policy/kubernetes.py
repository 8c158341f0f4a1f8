"""The [kubernetes] table of a policy."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from .sections import HostPath, Section
from .units import Duration


def _absolute(path: str) -> str:
    if not os.path.isabs(path):
        raise ValueError(f"{path!r} is relative; write the whole path, such as '/workspaces'")
    return path


def _object_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
        raise ValueError(f"{name!r} is not a Kubernetes name; use small letters, digits and hyphens")
    return name


_ObjectName = Annotated[str, AfterValidator(_object_name)]


class Kubernetes(Section):
    namespace: _ObjectName | None = Field(default=None, description="Where pods run; this program's own if unset")
    claim: _ObjectName = Field(default="sandbox-workspaces", description="The volume claim that holds the workspaces")
    mount_path: Annotated[HostPath, AfterValidator(_absolute)] = Field(
        default="/workspaces", description="Where this program has the whole claim mounted"
    )
    start_timeout: Annotated[Duration, Field(le=3600)] = Field(
        default=300.0, description="How long a pod may wait for a node and its image"
    )
    pod_lifetime: Annotated[Duration, Field(lt=2**31 - 1)] = Field(
        default=86400.0, description="The cluster ends a pod of this age; the next command gets a new one"
    )
    reserved_share: float = Field(
        default=0.05, gt=0, le=1, description="The share of a pod's limits that the scheduler sets aside for it"
    )
    pod_pids_limit: int | None = Field(
        default=None, ge=8, description="The podPidsLimit that you have set on every node's kubelet"
    )
