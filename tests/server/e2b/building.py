"""A program for E2B's Python SDK that builds templates. The server allows those, root and public ports."""

import os
import tempfile
import urllib.request
from pathlib import Path

import e2b
from e2b import Sandbox, Template


def failure(work, *arguments, **options):
    try:
        work(*arguments, **options)
    except Exception as error:
        return str(error)
    raise AssertionError(f"{work} did not fail")


def output(box, command, **options):
    return box.commands.run(command, **options).stdout


context = Path(tempfile.mkdtemp())
(context / "site/sub").mkdir(parents=True)
(context / "site/sub/page").write_text("served")
(context / "site/link").symlink_to("sub/page")
(context / "tool").write_text("#!/bin/sh\necho tool")
template = (
    Template(file_context_path=context)
    .from_base_image()
    .run_cmd("echo by root >/etc/mark", user="root")
    .set_envs({"A": "1", "B": r"$HOME/$(id)\$(id)"})
    .set_workdir("/srv/app")
    .copy("site", ".")
    .copy("tool", "/usr/local/bin/", user="root", mode=0o755)
    .run_cmd("touch sub/by-user; echo said")
    .set_start_cmd("python3 -m http.server 8080", e2b.wait_for_url("http://localhost:8080"))
)
lines = []
Template.build(template, "site", cpu_count=2, memory_mb=256, on_build_logs=lambda line: lines.append(line.message))
assert "said" in lines and any("does not allow 2 processors" in line for line in lines), lines
assert (Template.exists("site"), Template.exists("absent"), Sandbox.list().next_items()) == (True, False, [])

box = Sandbox.create("site", envs={"A": "2"}, network={"mask_request_host": "site.test:${PORT}"})
assert (box.get_info().template_id, box.get_info().memory_mb) == ("site", 256)
said = output(box, "pwd; cat /etc/mark; tool; echo $A $B; stat -c %U . sub link /usr/local/bin /usr/local/bin/tool")
assert said == "/srv/app\nby root\ntool\n2 /home/user/$(id)$(id)\nuser\nuser\nuser\nroot\nroot\n", said
public = urllib.request.Request(f"{os.environ['E2B_SANDBOX_URL']}/link", headers={"host": box.get_host(8080)})
assert urllib.request.urlopen(public).read() == b"served"
box.pause(keep_memory=False)
box.connect()
assert urllib.request.urlopen(public).read() == b"served"

assert (output(box, "whoami", user="root"), output(box, "sudo whoami")) == ("root\n", "root\n")
assert box.files.write("~/private", "1", user="root").path == "/root/private"
assert box.files.get_info("/root/private", user="root").owner == "root"
assert "Permission denied" in failure(box.files.read, "/root/private")
watch = box.files.watch_dir("/root", user="root")
box.files.remove("/root/private", user="root")
assert [(each.name, each.type.value) for each in watch.get_new_events()] == [("private", "remove")]
assert "lacks that user" in failure(box.commands.run, "true", user="nobody-here")
box.kill()

derived = Template().from_template("site").set_user("other").run_cmd('test "$(whoami)$A" = other1')
Template.build(derived, "site:v2")
Template.assign_tags("site:v2", "default")
assert sorted(each.tag for each in Template.get_tags("site")) == ["default", "v2"]
with Sandbox.create("site") as box:
    assert output(box, "whoami") == "other\n"

failing = Template().from_base_image().run_cmd("echo why; exit 3")
assert "ended with 3. why" in failure(Template.build, failing, "site")
assert "does not offer the image" in failure(Template.build, Template().from_image("example.test/image"), "site")
assert (Template.exists("site:default"), Sandbox.list().next_items()) == (True, [])
assert (Sandbox.delete_snapshot("site"), Template.exists("site")) == (True, False)
print("done")
