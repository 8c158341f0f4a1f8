"""What a machine does beyond one `docker run`: other users, entrypoints, and what holds against root."""

import os
import socket
import stat

import pytest

from sandbox import BackendError, DeniedError, PolicyError, RequestError, SandboxPolicy, SyncSandbox, remove_snapshot
from tests import support
from tests.machine.oracle import image, machine, task_image
from tests.support import BUSYBOX, DEBIAN

pytestmark = support.on("docker")

_ENTRYPOINT = """
cat >/enter <<'END'
#!/bin/sh
mkdir -p /www && echo served >/www/index.html && httpd -p 8080 -h /www
export FROM_ENTRYPOINT='a b
c'
exec "$@"
END
chmod +x /enter
"""


@pytest.fixture(scope="module")
def task():
    support.require("docker")
    with task_image(DEBIAN, "app") as name:
        yield name


@pytest.fixture(scope="module")
def entered():
    support.require("busybox")
    with image(BUSYBOX, _ENTRYPOINT, 'ENTRYPOINT ["/enter"]', 'CMD ["touch", "/of-cmd"]') as name:
        yield name


def test_a_command_can_be_any_user(backend, task):
    with SyncSandbox(None, machine(task)) as box:
        shown = {
            user: box.run("echo $(id -u) $(id -G) $HOME >/dev/stdout", user=user).stdout.strip()
            for user in (None, "root", 1500, "app:root", "4321", "4321:team")
        }
        assert shown == {
            None: "1500 1500 1600 /home/app",
            "root": "0 0 /root",
            1500: "1500 1500 1600 /home/app",
            "app:root": "1500 0 /home/app",
            "4321": "4321 0 /",
            "4321:team": "4321 1600 /",
        }
        for user in ("nobody-else", "app:no-group"):
            with pytest.raises(RequestError, match="lacks that user or group"):
                box.run("true", user=user)
        for user in ("", "a b", True, "a:b:c"):
            with pytest.raises(RequestError, match="a name or a number"):
                box.run("true", user=user)
        box.run("useradd -u 1700 late", user="root")
        job = box.start("id -u; test -O $(tty)", pty=True, user="late")
        assert (job.wait(60), job.read().text.strip()) == (0, "1700")


def test_the_policy_can_name_the_user(backend, task):
    with SyncSandbox(None, machine(task, container={"user": "nobody"})) as box:
        assert box.run("id -un").stdout == "nobody\n"
    with pytest.raises(BackendError, match="has no user 'agent'"):
        SyncSandbox(None, machine(task, container={"user": "agent"})).open()


def test_set_id_programs_can_be_switched_off(backend, task):
    for set_id, uid in ((True, "0\n"), (False, "1500\n")):
        with SyncSandbox(None, machine(task, container={"set_id": set_id})) as box:
            assert box.run("/usr/local/bin/id -u").stdout == uid


def test_a_users_bashrc_never_runs_as_root(backend, task):
    with (
        image(task, "echo 'export READ_BY=$(id -un)' >/home/app/.bashrc", "USER app") as name,
        SyncSandbox(None, machine(name, container={"bashrc": True})) as box,
    ):
        assert box.run("echo $READ_BY $HOME", user="root").stdout == "app /root\n"


def test_elsewhere_another_user_is_refused(backend, workspace):
    for policy in (SandboxPolicy.preset("trusted"), support.policy_for("docker")):
        with SyncSandbox(workspace, policy) as box, pytest.raises(DeniedError, match="machine"):
            box.run("touch ran", user="nobody")
    assert not os.listdir(workspace)


def test_a_result_says_what_its_command_used(backend):
    program = "import time; x = b'x' * (200 << 20)\nwhile time.process_time() < 0.3: pass"
    with SyncSandbox(None, machine(DEBIAN)) as box:
        heavy = box.run(f'python3 -c "{program}"; true')
        light = box.run("sleep 0.3")
    assert heavy.cpu_time >= 0.3 > light.cpu_time
    assert 300 << 20 > heavy.peak_memory >= 200 << 20 > light.peak_memory > 0


def test_the_entrypoint_runs_first(backend, entered):
    with SyncSandbox(None, machine(entered)) as box:
        done = box.run('pwd; wget -qO- 127.0.0.1:8080; echo "$FROM_ENTRYPOINT"; ls -A /dev/shm /of-cmd')
        assert done.stdout == "/\nserved\na b\nc\n/dev/shm:\n"
        assert box.run("echo $FROM_ENTRYPOINT", env={"FROM_ENTRYPOINT": "mine"}).stdout == "mine\n"
        assert box.notices == []


def test_the_entrypoint_can_run_the_images_command(backend, entered):
    with SyncSandbox(None, machine(entered, container={"command": "image"})) as box:
        assert box.run("until [ -e /of-cmd ]; do sleep .05; done; cat /www/*", timeout=60).stdout == "served\n"


def test_a_skipped_entrypoint_is_named(backend, entered):
    policy = SandboxPolicy(container={"image": entered})
    with SyncSandbox(None, policy) as box:
        assert "entrypoint (/enter) was not run" in box.run("true").notices[0]
    for quiet in (policy, machine(entered)):
        with SyncSandbox(None, quiet.replace(container={"entrypoint": []})) as box:
            assert (box.run("ls /www").exit_code, box.notices) == (1, [])


@pytest.mark.parametrize(
    ("entrypoint", "seconds", "notice"),
    [
        (["sh", "-c", "echo broken; exit 3"], 100, "ended with exit code 3. broken"),
        (["/missing"], 100, "exit code 127"),
        (["sh", "-c", "sleep 600; true"], 0.5, "has not run its command within 0.5 s"),
        (["sh", "-c", "exec sleep 600"], 100, None),  # It has dropped its arguments, so nothing is waited for.
    ],
)
def test_an_entrypoint_that_never_runs_its_command(backend, entrypoint, seconds, notice):
    with SyncSandbox(
        None, machine(BUSYBOX, container={"entrypoint": entrypoint, "entrypoint_timeout": seconds})
    ) as box:
        assert box.run("echo on").stdout == "on\n"
        assert [notice in each for each in box.notices] == ([True] if notice else [])


def test_a_deadline_holds_against_root(backend):
    hiding = "setsid su nobody -s /bin/sh -c 'exec sleep 601' & until pgrep -xf 'sleep 601'; do :; done;"
    with SyncSandbox(None, machine(DEBIAN)) as box:
        box.run("echo kept >/file; (setsid sleep 602 >/dev/null &)")
        for attempt in ("", "kill -STOP $PPID;", "kill -9 $PPID;", "kill -9 1; kill -STOP 1;"):
            assert box.run(f"{hiding} {attempt} exec sleep 601", timeout=1).killed
            assert box.run("pgrep -a sleep | cut -d' ' -f3; cat /file").stdout == "602\nkept\n"
        box.run("kill -9 -1")
        assert box.run("pgrep sleep; cat /file").stdout == "kept\n"
        assert box.workspace.read_text("file") == "kept\n"


def test_limits_hold_against_root(backend):
    lift = "for f in /sys/fs/cgroup/{,*/}{memory.max,memory.limit_in_bytes,pids.max}; do echo 999999999 >$f; done;"
    with SyncSandbox(None, machine(DEBIAN, limits={"memory": "200MiB", "processes": 64})) as box:
        assert box.run(lift + "python3 -c \"b'x' * (400 << 20)\"").out_of_memory
        done = box.run(lift + "for i in $(seq 100); do sleep 600 & done; wait", timeout=60)
        assert any("limits.processes" in notice for notice in done.notices)


def test_a_fork_is_the_same_machine(backend, entered):
    with SyncSandbox(None, machine(entered)) as box:
        box.run("mkdir -p /tmp; echo saved >/tmp/file")
        saved = box.snapshot()
    try:
        with SyncSandbox.from_snapshot(saved) as fork:
            assert fork.run("cat /tmp/file; wget -qO- 127.0.0.1:8080").stdout == "saved\nserved\n"
    finally:
        remove_snapshot(saved)


def test_a_fork_keeps_the_images_user(backend, task):
    with SyncSandbox(None, machine(task)) as box:
        saved = box.snapshot()
    try:
        with SyncSandbox.from_snapshot(saved) as fork:
            assert fork.run("id -un; echo $HOME; pwd").stdout == "app\n/home/app\n/app\n"
    finally:
        remove_snapshot(saved)


def test_beside_a_host_directory_the_hosts_rules_stay(backend, workspace, task):
    support.repository(workspace)
    attempts = """cp /bin/true a; cp a b; chmod 4755 a; chmod 2755 b; mknod c b 8 0
        printf '#!/bin/sh\\n' >.git/hooks/pre-commit; cat /tmp/from-the-image; touch /etc/new && echo wrote"""
    with SyncSandbox(workspace, machine(task, container={"user": "root"})) as box:
        assert box.run(attempts).stdout == "/tmp/from-the-image\nwrote\n"
        assert any("sudo does not work" in gap for gap in box.enforcement.not_enforced)
    assert [stat.S_IMODE((workspace / name).stat().st_mode) & 0o6000 for name in "ab"] == [0, 0]
    assert not (workspace / "c").exists()
    assert not (workspace / ".git/hooks/pre-commit").exists()
    by_name = machine(task, container={"user": "app"})
    with SyncSandbox(workspace, by_name) as box, pytest.raises(PolicyError, match="needs the numbers"):
        box.run("true")


def test_a_granted_directory_counts_as_the_hosts(backend, workspace):
    with SyncSandbox(None, machine(DEBIAN, filesystem={"writable": [workspace]})) as box:
        assert box.run(f"cp /bin/true {workspace}/a && ! chmod 4755 {workspace}/a").exit_code == 0


def test_a_user_of_any_group_leaves_no_set_group_id_file(backend, workspace):
    workspace.chmod(0o777)
    policy = machine(DEBIAN, container={"user": "1500:0"}, filesystem={"writable": [workspace]})
    with SyncSandbox(None, policy) as box:
        box.run(f"cd {workspace}; cp /bin/true a; chmod 750 a; chmod 2755 a")
    assert stat.S_IMODE((workspace / "a").stat().st_mode) == 0o750


def test_the_images_preloaded_libraries_reach_commands_and_not_our_programs(backend):
    support.require("docker")
    script = "cp /lib/*/libdl.so.2 /preloaded.so; echo /preloaded.so >/etc/ld.so.preload"
    with image(DEBIAN, script) as name, SyncSandbox(None, machine(name)) as box:
        assert "/preloaded.so" in box.run("cat /proc/self/maps").stdout
        ours = box.files.read_text("/proc/self/maps")
    assert "/bin/interpreter" in ours and "/preloaded.so" not in ours


def test_a_paused_sandbox_refuses_a_shells_command_and_keeps_the_shell(backend):
    with SyncSandbox(None, machine(DEBIAN)) as box, box.shell() as shell:
        shell.run("word=kept")
        box.pause()
        with pytest.raises(RequestError, match="paused"):
            shell.run("true", timeout=5)
        box.resume()
        assert shell.run("echo $word").stdout == "kept\n"


def test_a_server_can_have_port_80_under_an_allow_list(backend):
    with SyncSandbox(None, machine(BUSYBOX, network=["example.com"])) as box:
        done = box.run("mkdir /www; echo served >/www/index.html; httpd -p 80 -h /www; wget -Y off -qO- 127.0.0.1")
        assert done.stdout == "served\n", done.stderr


@pytest.mark.long
def test_sudo_and_sshd_from_apt(backend, task):
    # A mirror may have a private address, which the allow-list admits only if it is listed too.
    mirror = ["deb.debian.org", socket.gethostbyname("deb.debian.org")]
    with SyncSandbox(None, machine(task, network=mirror)) as box:
        install = "apt-get update -qq && apt-get install -qq --no-install-recommends sudo openssh-server openssh-client"
        done = box.run(f"{install} && echo 'app ALL=NOPASSWD: ALL' >/etc/sudoers.d/app", user="root")
        assert done.exit_code == 0, done
        log_in = """sudo id -u && sudo mkdir -p /run/sshd && sudo /usr/sbin/sshd
            ssh-keygen -q -N '' -f ~/.ssh/id_rsa -t rsa && cp ~/.ssh/id_rsa.pub ~/.ssh/authorized_keys
            ssh -o StrictHostKeyChecking=no 127.0.0.1 whoami"""
        assert box.run(log_in).stdout == "0\napp\n"
