"""A container on Docker, or on Podman through its Docker socket.

What it promises. Commands run in a container that has no capabilities, a read-only root and no
network, unless the policy grants them. Of the host it sees only the plan's mounts. It ends when
the program that started it ends, however that happens.

How it works. `backend.start` takes these steps:

1. `engine` connects to the daemon that `address` finds, through `ssh` if it is remote.
2. `images` pulls or builds the policy's image, and adds a layer with the supervisor. A workspace
   in the image gets no such layer: there the supervisor comes on a volume, from `volumes`.
3. `container` turns the plan into the request that creates the container, with `gpus`. It does no I/O.
4. `starting` creates the container, attaches, and starts it. The supervisor is its first process, and
   the attach stream is the only way to speak to it.
5. Before it runs a command, the supervisor checks what `container.expected` lists.

`kept` finds the container of a kept sandbox, which is started again or taken over through an exec.
`saving` commits a running container as an image. `owners` labels each container with the process
that made it, so that one which was never started can be found and removed.

Why so. No command can kill or stop a namespace's first process, and when that exits the kernel
ends all the others. So the end of the supervisor's input ends the sandbox, with no help from the
host. Attaching comes before starting so that this holds from the first moment. The check comes
last because engines and runtimes accept settings that they then ignore.
"""

from ..capabilities import Capabilities

DOCKER = Capabilities(
    "docker",
    "docker",
    "docker.backend",
    confines=True,
    mounts=True,
    shadows=True,
    container=True,
    limits_processes=True,
    limits_disk=True,
    adds_capabilities=True,
    builds=True,
    carries_ssh=True,
    keeps=True,
    filters=True,
)
