"""The supervisor: the resident program inside the sandbox that runs every command.

What it promises
    It has confined itself before the first command starts, and every command inherits that confinement. A
    deadline or a kill ends every process that a command started, even one that left its session. When the
    host's stream closes, everything ends, unless the sandbox is kept. The host relies on none of its answers:
    commands may run as the same user, so the host treats each frame from here as untrusted.

How it works
    The host holds one byte stream to it, which carries numbered channels (`frames`, `channels`).

    1. `main` reads the settings, verifies what a container engine claims to have set up (`checks`), prepares
       files and ports, and then applies `landlock` and `seccomp` to itself.
    2. `loop` polls the stream and all pipes and sockets in one thread.
    3. `starter` hands each command to a `reaper`: a child process that is the command's parent and a
       subreaper in the kernel's sense. All that the command starts stays below it, where `processes` finds
       it. To save time, a shell may have been started in advance (`waiting`).
    4. `running` enforces deadlines and `limits`, stops commands while the host is suspended (`freezer`),
       and reports each exit.
    5. Under a network allow-list, `proxy_ports` accepts connections on the loopback and passes them to the
       host's proxy. With lent ssh keys, `agent_socket` does the same for the host's filtering agent.
    6. With command rules or an audit log, the filter suspends each exec. The `mediator`'s thread reads it
       (`callers`) and passes it to the host (`execs`), with the number that the process has inherited (`tags`).

    In a machine it is root, and starts each command as one of the image's `users`. `entrypoint` waits for the
    image's own start. In a kept sandbox it outlives the host's stream, and waits for another (`keeping`, `handover`).

    Where no PID namespace ends with the supervisor, it first forks, and the parent stays as a `watchdog`
    that kills whatever is left. Under Landlock the watchdog also answers the system calls that Landlock does
    not govern (`mediator`, `metadata`, `scheduling`).

Why
    Confinement is set up once, so a command costs little more than a fork, and every backend shares one
    implementation of deadlines and kills.

    The package uses only the standard library and runs as the top-level package `_supervisor`, so that `pack`
    can copy it, with the interpreter, into an image that has no Python. It imports all it needs at its start,
    since Landlock may put the interpreter's files out of reach afterwards. Each import delays every start,
    which is why it does without `typing`, `dataclasses` and `contextlib`.
"""

# For `python -c`. The argument is the directory that holds this package. It goes last on the path, so that
# nothing in it can take the place of a standard module.
BOOT = "import sys;sys.path.append(sys.argv[1]);from _supervisor.main import main;main()"
# Ignore Python's environment variables, the working directory and site-packages, which a command could fill.
FLAGS = ("-I", "-S", "-X", "utf8")
