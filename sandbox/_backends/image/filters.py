"""The seccomp filter that a sandbox has before any of the image's code runs. No I/O.

It takes the place of an engine's own. The supervisor's would come too late if the image got code into the supervisor,
and a machine has none.
"""

from ..._supervisor import seccomp
from ..._supervisor.seccomp import Rule

_SUCCESS = 0  # As a rule's error, it has the call return at once, with nothing done.
_FOR_CAPABILITY = {
    "CHOWN": ("chown", "fchown", "lchown", "fchownat"),
    "SETUID": ("setuid", "setreuid", "setresuid"),
    "SETGID": ("setgid", "setregid", "setresgid", "setgroups"),
}


def program(*, refused_modes: int, pretended_capabilities: tuple[str, ...]) -> bytes:
    """Where root is the only user, package managers work only if changes of user and owner seem to."""
    rules = seccomp.rules(landlock_abi=0, network=False, is_mediated=False, set_id_bits=refused_modes)
    for capability in pretended_capabilities:
        rules += [Rule(call, error=_SUCCESS) for call in _FOR_CAPABILITY.get(capability, ())]
    return seccomp.assemble(rules)
