"""Images for the tests of machines, and what plain `docker run` does with them."""

import os
import shlex
import subprocess
from contextlib import contextmanager

from sandbox import SandboxPolicy, SyncSandbox
from tests.machine.probes import PROBES

# As a task's Dockerfile would leave it. It suits Debian and a bare busybox.
_PREPARE = """
mkdir -p /tmp /var/tmp /root /home/app /srv /app/old /app/folder /usr/local/bin
chmod 1777 /tmp /var/tmp
[ -f /etc/passwd ] || { echo root:x:0:0::/root:/bin/sh >/etc/passwd; echo root:x:0: >/etc/group; : >/etc/shadow; }
chmod 640 /etc/shadow
echo app:x:1500:1500::/home/app:/bin/sh >>/etc/passwd
echo 'app:*:19000:0:99999:7:::' >>/etc/shadow
printf 'app:x:1500:\\nteam:x:1600:app\\n' >>/etc/group
for file in /tmp/from-the-image /var/tmp/from-the-image /root/.from-the-image /home/app/.from-the-image \\
    /srv/private /srv/of-the-team /app/file /app/old/inner /app/folder/inner; do
  echo "$file" >"$file"
done
cp -L "$(command -v /usr/bin/id || echo /bin/id)" /usr/local/bin/id && chmod 4755 /usr/local/bin/id
chmod 600 /srv/private && touch -d '2020-01-01 00:00:00' /srv/private
chgrp team /srv/of-the-team && chmod 640 /srv/of-the-team
chown -R app:app /home/app /app
"""
_SETTINGS = ("WORKDIR /app", 'ENV GREETING="two words"', "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin")
_END = "--- exit code"


def docker(*arguments, input=None):
    done = subprocess.run(["docker", *arguments], input=input, capture_output=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


@contextmanager
def image(base, script="", *settings):
    """Yields the name of an image in which `script` has run, with these lines of a Dockerfile applied."""
    name = f"sandbox-test-{os.urandom(6).hex()}"
    try:
        docker("run", "--name", name, "--network", "none", "--user", "0", base, "sh", "-ec", script)
        changes = [word for setting in ('CMD ["sh"]', *settings) for word in ("--change", setting)]
        docker("commit", *changes, name, name)
    finally:
        docker("rm", "--force", "--volumes", name)
    try:
        yield name
    finally:
        docker("rmi", "--force", name)


def task_image(base, user):
    return image(base, _PREPARE, *_SETTINGS, f"USER {user}")


def machine(image, **changes):
    return SandboxPolicy(extends="machine", container={"image": image}).replace(**changes)


def _command(script):
    return ["sh", "-c", f"exec 2>&1\n{script}"]


def under_docker_run(image):
    """The output and the exit code of each probe, by its name."""
    lines = [f'{shlex.join(_command(script))}; echo "{_END} $?"' for script in PROBES.values()]
    # These change nothing on Docker. They give Podman the same defaults, as a machine does.
    defaults = ["--shm-size=64m", *(f"--cap-add={name}" for name in ("AUDIT_WRITE", "MKNOD", "NET_RAW"))]
    output = docker("run", "--rm", "--network", "none", *defaults, image, "sh", "-c", "\n".join(lines))
    results = {}
    for name in PROBES:
        text, _, output = output.partition(_END)
        code, _, output = output.partition("\n")
        results[name] = (text, int(code))
    return results


def in_a_sandbox(policy):
    results = {}
    with SyncSandbox(None, policy) as box:
        for name, script in PROBES.items():
            done = box.run(_command(script), timeout=60)
            results[name] = (done.stdout, done.exit_code)
    return results


def differences(expected, found):
    return {name: (expected[name], found[name]) for name in PROBES if expected[name] != found[name]}
