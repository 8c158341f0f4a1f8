"""The [kubernetes] table of a policy."""

import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .._base.units import Duration, Size
from .sections import HostPath, Section


def _absolute(path: str) -> str:
    if not os.path.isabs(path):
        raise ValueError(f"{path!r} is relative; write the whole path, such as '/workspaces'")
    return path


def _object_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
        raise ValueError(f"{name!r} is not a Kubernetes name; use small letters, digits and hyphens")
    return name


_LABEL = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


def _label_key(key: str) -> str:
    if not re.fullmatch(rf"([a-z0-9.-]{{1,253}}/)?{_LABEL}", key):
        raise ValueError(f"{key!r} is not the key of a label or a taint; write one such as 'example.com/pool'")
    return key


def _label_value(value: str) -> str:
    if value and not re.fullmatch(_LABEL, value):
        raise ValueError(f"{value!r} is not the value of a label or a taint; use up to 63 letters, digits and '-_.'")
    return value


_ObjectName = Annotated[str, AfterValidator(_object_name)]
_LabelKey = Annotated[str, AfterValidator(_label_key)]
_LabelValue = Annotated[str, AfterValidator(_label_value)]


class Toleration(Section):
    key: _LabelKey = Field(description="The taint's key")
    operator: Literal["Equal", "Exists"] = Field(default="Equal", description="Exists accepts any value")
    value: _LabelValue | None = Field(default=None, description="The taint's value")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        default=None, description="The taint's effect; any if unset"
    )

    @model_validator(mode="after")
    def _value_needs_equal(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError("the operator 'Exists' takes no value; remove one of them")
        return self


class Kubernetes(Section):
    namespace: _ObjectName | None = Field(default=None, description="Where pods run; this program's own if unset")
    claim: _ObjectName = Field(default="sandbox-workspaces", description="The volume claim that holds the workspaces")
    mount_path: Annotated[HostPath, AfterValidator(_absolute)] = Field(
        default="/workspaces", description="Where this program has the whole claim mounted"
    )
    own_claim: _ObjectName | None = Field(
        default=None, description="With no host directory, keep the workspace on this claim, made at first use"
    )
    own_claim_size: Size | None = Field(default=None, description="Its size. A server then gives each sandbox one")
    storage_class: _ObjectName | None = Field(default=None, description="Its class; the cluster's default if unset")
    node_selector: dict[_LabelKey, _LabelValue] = Field(default={}, description="Labels that a pod's node must have")
    tolerations: tuple[Toleration, ...] = Field(default=(), description="Taints that a pod's node may have")
    start_timeout: Annotated[Duration, Field(le=3600)] = Field(
        default=300.0, description="How long a pod may wait for a node and its image"
    )
    pod_lifetime: Annotated[Duration, Field(lt=2**31 - 1)] = Field(
        default=86400.0, description="The cluster ends a pod of this age; the next command gets a new one"
    )
    reserved_share: float = Field(
        default=0.05, gt=0, le=1, description="The share of a pod's limits that the scheduler sets aside for it"
    )
    user_namespace: bool = Field(default=False, description="Give each pod users of its own, by hostUsers: false")
    pod_pids_limit: int | None = Field(
        default=None, ge=8, description="The podPidsLimit that you have set on every node's kubelet"
    )
