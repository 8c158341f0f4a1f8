"""A program for E2B's blocking Python SDK. With the argument `plot` it uses the code interpreter too."""

import base64
import io
import os
import sys
import time
import urllib.error
import urllib.request

import e2b
from e2b import Sandbox, SandboxQuery


def fails(kind, words, work, *arguments, **options):
    try:
        work(*arguments, **options)
    except kind as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"{work} did not fail")


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def commands(box):
    lines = []
    done = box.commands.run("echo $A$B; pwd; echo e >&2", envs={"B": "2"}, on_stdout=lines.append)
    assert (done.stdout, done.stderr, "".join(lines)) == ("12\n/home/user\n", "e\n", done.stdout), done
    assert fails(e2b.CommandExitException, "3", box.commands.run, "exit 3").exit_code == 3
    assert box.commands.run("pwd", cwd="/tmp").stdout == "/tmp\n"
    assert len(box.commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000
    fails(e2b.InvalidArgumentException, "does not exist", box.commands.run, "true", cwd="/absent")
    fails(e2b.TimeoutException, "", box.commands.run, "sleep 60", timeout=0.5)
    assert box.commands.run("whoami").stdout == "user\n"
    fails(e2b.SandboxException, "--allow root", box.commands.run, "id", user="root")
    until(lambda: not box.commands.list())

    echo = box.commands.run("cat", background=True, stdin=True)
    assert [each.pid for each in box.commands.list()] == [echo.pid]
    echo.disconnect()
    again = box.commands.connect(echo.pid)
    box.commands.send_stdin(echo.pid, "typed\n")
    box.commands.close_stdin(echo.pid)
    assert again.wait().stdout == "typed\n"
    sleeper = box.commands.run("sleep 60", background=True)
    assert (sleeper.kill(), sleeper.kill()) == (True, False)


def terminal(box):
    shell, screen = box.pty.create(e2b.PtySize(rows=24, cols=80)), []
    box.pty.resize(shell.pid, e2b.PtySize(rows=30, cols=100))
    box.pty.send_stdin(shell.pid, b"stty size; exit\n")
    assert shell.wait(on_pty=screen.append).exit_code == 0
    assert b"30 100" in b"".join(screen), screen


def files(box):
    data = os.urandom(3 << 20)
    assert box.files.write("d/a b.txt", "é").path == "/home/user/d/a b.txt"
    box.files.write("/tmp/x/data", io.BytesIO(data))
    box.files.write("/tmp/x/zipped", data, gzip=True)
    box.files.write_files([{"path": "d/e/1", "data": "1"}, {"path": "~/d/e/2", "data": b"2"}])
    assert box.files.read("/home/user/d/a b.txt") == "é"
    assert box.files.read("/tmp/x/data", format="bytes") == box.files.read("/tmp/x/zipped", format="bytes") == data
    assert [(each.name, each.type.value) for each in box.files.list("d")] == [("a b.txt", "file"), ("e", "dir")]
    assert len(box.files.list("d", depth=2)) == 4
    assert (box.files.make_dir("new"), box.files.make_dir("new")) == (True, False)
    assert box.files.rename("d/e/1", "new/one").size == 1
    box.commands.run("ln -s one new/link")
    assert box.files.get_info("new/link").symlink_target == "/home/user/new/one"
    box.files.remove("d/e")
    assert (box.files.exists("d/e"), box.files.exists("d")) == (False, True)
    fails(e2b.NotFoundException, "does not exist", box.files.read, "absent")
    fails(e2b.SandboxException, "Permission denied", box.files.write, "/etc/x", "")

    assert box.files.write("noted", "1", metadata={"by": "me"}).metadata == {"by": "me"}
    assert box.files.rename("noted", "d/noted").metadata == {"by": "me"}
    assert (box.files.write("d/noted", "2").metadata, box.files.get_info("d/noted").metadata) == (None, None)
    urllib.request.urlopen(box.upload_url("sent", use_signature_expiration=60), b"signed")
    assert urllib.request.urlopen(box.download_url("sent")).read() == b"signed"

    script = "mkdir -p .local/bin; echo 'echo found' >.local/bin/installed; chmod +x .local/bin/installed"
    box.commands.run(script)
    assert box.commands.run("installed").stdout == "found\n"

    watch = box.files.watch_dir("new", recursive=True)
    box.commands.run("mkdir new/sub; echo 1 >new/sub/f; rm new/link")
    seen = {(each.name, each.type.value) for each in watch.get_new_events()}
    assert seen == {("sub", "create"), ("sub/f", "create"), ("sub/f", "write"), ("link", "remove")}, seen
    watch.stop()


def port(box):
    def fetch(**headers):
        request = urllib.request.Request(f"{os.environ['E2B_SANDBOX_URL']}/new/one", None, headers)
        try:
            return urllib.request.urlopen(request).read()
        except urllib.error.HTTPError as error:
            return error.code

    box.commands.run("python3 -m http.server 8080", background=True).disconnect()
    until(lambda: fetch(host=box.get_host(8080), **{"e2b-traffic-access-token": box.traffic_access_token}) == b"1")
    assert fetch(host=box.get_host(8080)) == 401


def life(box):
    def listed(**query):
        return [each.sandbox_id for each in Sandbox.list(SandboxQuery(metadata=LABEL, **query)).next_items()]

    assert (listed(), box.get_info().metadata, box.is_running()) == ([box.sandbox_id], LABEL, True)
    box.set_timeout(1000)
    assert 990 < box.get_info().end_at.timestamp() - time.time() <= 1000
    fails(e2b.SandboxException, "lifetime", box.set_timeout, 10**7)
    until(box.get_metrics)
    assert 0 < box.get_metrics()[-1].mem_used < box.get_metrics()[-1].mem_total == 1 << 30
    box.files.write("/tmp/kept", "2")
    sleeper = box.commands.run("sleep 600", background=True, timeout=0)
    box.pause()
    assert (listed(state=[e2b.SandboxState.PAUSED]), box.is_running()) == ([box.sandbox_id], False)
    assert Sandbox.connect(box.sandbox_id).commands.run("cat new/one; echo $A").stdout == "11\n"
    assert sleeper.pid in [each.pid for each in box.commands.list()]

    snapshot = box.create_snapshot()
    assert [each.snapshot_id for each in box.list_snapshots().next_items()] == [snapshot.snapshot_id]
    for copy in (Sandbox.create(snapshot.snapshot_id), *box.fork()):
        assert (copy.commands.run("cat new/one /tmp/kept; echo $A").stdout, copy.kill()) == ("121\n", True)
    assert (Sandbox.delete_snapshot(snapshot.snapshot_id), Sandbox.delete_snapshot(snapshot.snapshot_id)) == (
        True,
        False,
    )

    box.update_network({"deny_out": ["192.0.2.0/24"]})
    assert box.get_info().network["deny_out"] == ["192.0.2.0/24"]
    fails(e2b.SandboxException, "no network", Sandbox.create, network={"allow_out": ["example.com"]})
    fails(e2b.SandboxException, "public-ports", Sandbox.create, network={"allow_public_traffic": True})
    fails(e2b.SandboxException, "No template", Sandbox.create, "absent")
    brief = Sandbox.create()
    brief.set_timeout(0)
    until(lambda: not brief.is_running())
    assert (box.kill(), box.kill(), box.is_running(), listed()) == (True, False, False, [])
    fails(e2b.NotFoundException, "", Sandbox.connect, box.sandbox_id)


def data_of_results(box):
    def chart(code):
        return box.run_code(f"{code}; plt.show()").results[0].chart

    table = box.run_code("import pandas; pandas.DataFrame({'a': [1.5, None], 'b': ['x', 'y']})").results[0].data
    assert table == {"a": [1.5, None], "b": ["x", "y"]}, table
    line = chart("plt.plot([1, 2], [3, 4], label='up'); plt.axhline(1); plt.xlabel('Time (s)')")
    assert (line.x_unit, [(each.label, each.points) for each in line.elements]) == ("s", [("up", [(1, 3), (2, 4)])])
    assert [(each.label, each.value) for each in chart("plt.barh(['a', 'b'], [5, 7])").elements] == [("a", 5), ("b", 7)]
    assert [each.angle for each in chart("plt.pie([3, 1])").elements] == [270, 90]
    (spread,) = chart("plt.boxplot([1, 2, 3, 4, 50])").elements
    assert (spread.min, spread.median, spread.max, spread.outliers) == (1, 3, 4, [50])
    both = chart("left, right = plt.subplots(1, 2)[1]; left.scatter([1], [2]); right.imshow([[1]])")
    assert [each.type.value for each in both.elements] == ["scatter", "unknown"]


def languages(box):
    assert {"python", "javascript"} <= {each.language for each in box.list_code_contexts()}
    fails(e2b.SandboxException, "400", box.create_code_context, cwd="/absent")
    fails(e2b.SandboxException, "no Jupyter kernel for 'cobol'", box.run_code, "1", language="cobol")
    box.run_code("import { sep } from 'node:path'; let n = 1", language="js")
    assert box.run_code("let n = await 2; sep + n + process.env.B", language="js", envs={"B": "3"}).text == "/23"
    fails(e2b.TimeoutException, "", box.run_code, "while (true) {}", language="js", timeout=1)
    assert box.run_code("console.log(n, process.env.B)", language="js").logs.stdout == ["2 undefined\n"]
    assert box.run_code("const s: string = 'typed'; s", language="ts").text == "typed"
    assert box.run_code("null.a", language="ts").error.name == "TypeError"
    box.run_code("cd /usr", language="bash")  # It is a Jupyter kernel like any other.
    assert box.run_code("echo $PWD$B", language="bash", envs={"B": "'"}).logs.stdout == ["/usr'\n"]
    assert box.run_code("os._exit(1)").error.name == "KernelDied"
    assert box.run_code("1 + 1").text == "2"


def plot():
    from e2b_code_interpreter import Sandbox

    with Sandbox.create(envs={"A": "1"}) as box:
        box.run_code("import os; x = 6")
        assert box.run_code("x * 7").text == "42"
        assert box.run_code("print(os.environ['A'] + os.environ['B'])", envs={"B": "2"}).logs.stdout == ["12\n"]
        assert box.run_code("1 / 0").error.name == "ZeroDivisionError"
        assert box.run_code("x", context=box.create_code_context()).error.name == "NameError"
        drawn = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
        assert base64.b64decode(drawn.results[0].png).startswith(b"\x89PNG"), drawn
        fails(e2b.TimeoutException, "", box.run_code, "while True: pass", timeout=1)
        box.pause()
        assert box.connect().run_code("x").text == "6"
        data_of_results(box)
        languages(box)
    with Sandbox.create("base") as box:
        fails(e2b.SandboxException, "not support run_code", box.run_code, "1")


LABEL = {"run": f"a b&c={os.urandom(4).hex()}%41"}
sandbox = Sandbox.create(envs={"A": "1"}, metadata=LABEL)
for part in (commands, terminal, files, port, life):
    part(sandbox)
if "plot" in sys.argv:
    plot()
print("done")
