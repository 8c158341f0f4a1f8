"""Makes, or enters, the namespaces that hold a private view's overlay.

overlay mount FOLDER OPTIONS LOWER [HOME]   sends the overlays and the namespaces on standard input, which is a socket
overlay enter NAMESPACES COMMAND…           executes a command in them
"""

import os
import socket

from . import kernel


def main(how: str, *arguments: str) -> None:
    if how == "mount":
        _mount(*arguments)
    else:
        namespaces, *command = arguments
        kernel.enter(namespaces)
        os.execv(command[0], command)


def _mount(folder: str, options: str, lower: str, home: str = "") -> None:
    os.chdir(folder)
    is_root = os.geteuid() == 0
    if is_root:
        kernel.call("unshare", kernel.CLONE_NEWNS)
    else:
        kernel.unshare_as_same_user(kernel.CLONE_NEWNS)
    kernel.call("mount", None, "/", None, kernel.MS_SLAVE | kernel.MS_REC, None)

    _overlay(lower, "files", options)
    held = ["files"]
    if home:
        _overlay(home, "home/files", options)
        held.append("home/files")
    if not is_root:
        held.append("/proc/self/ns/user")
    held.append("/proc/self/ns/mnt")
    with socket.socket(fileno=0) as host:
        socket.send_fds(host, [b"."], [os.open(path, os.O_RDONLY) for path in held])


def _overlay(lower: str, target: str, further_options: str) -> None:
    """Its changes go to `upper`, beside the target."""
    beside = os.path.dirname(target) or "."
    # By descriptor, since a path may hold a comma.
    options = f"lowerdir=/proc/self/fd/{os.open(lower, os.O_PATH)},upperdir={beside}/upper,workdir={beside}/work,"
    options += f"index=off,metacopy=off,{further_options}"
    kernel.call("mount", "overlay", target, "overlay", kernel.NOSUID | kernel.NODEV, options)
