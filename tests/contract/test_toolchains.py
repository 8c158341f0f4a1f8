"""The host's own tools work under the default policy."""

import subprocess
import sys
import sysconfig

import pytest

from tests.support import LANDLOCK, on, require_program, write_files

pytestmark = pytest.mark.anyio
LOCAL = ("bubblewrap", *LANDLOCK)


@on(*LOCAL)
async def test_a_projects_tests_run_from_its_virtual_environment(open_box, workspace):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    (packages,) = workspace.glob(".venv/lib/*/site-packages")
    write_files(packages, {"dependency.py": "ANSWER = 42", "lent.pth": sysconfig.get_path("purelib")})
    test = "import dependency, ssl, sqlite3\ndef test_it(tmp_path): assert dependency.ANSWER == 42"
    write_files(workspace, {"test_it.py": test})
    async with open_box(filesystem={"readable": [sys.prefix, sys.base_prefix]}) as box:
        done = await box.run(". .venv/bin/activate; python -m pytest -q", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "1 passed" in done.stdout, done


@on(*LOCAL)
@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("gcc", """echo '#include <stdio.h>\nint main(void) { puts("42"); }' >a.c && gcc a.c && ./a.out"""),
        ("node", """node -e 'console.log(require("child_process").execSync("printf 42") + "")'"""),
        ("python3", "python3 -c 'import asyncio; print(asyncio.run(asyncio.sleep(0, 42)))'"),
    ],
    ids=["gcc", "node", "python"],
)
async def test_programs_on_path(box, program, script):
    require_program(program)
    done = await box.run(script)
    assert done.stdout == "42\n", done
