"""What GitHub's runners are given to run."""

import shutil
import subprocess
import sys

import pytest
import yaml

from tests import support

# It stands for a Python 3.10, whose pip refuses the package and which cannot reach an index for uv either.
OLD_PYTHON = "#!/bin/sh\nexit 1\n"
# Only the choice of interpreter is tried here, so the real one gets a pip that installs nothing.
NEW_PYTHON = f"""#!/bin/sh
[ "$1" = -m ] || exec {sys.executable} "$@"
{sys.executable} "$@" --without-pip && printf '#!/bin/sh\\necho "$@" >installed' >sandbox-action/bin/pip
chmod +x sandbox-action/bin/pip
"""


@pytest.mark.parametrize("place", ["bin/python3.12", "cache/Python/3.12.7/x64/bin/python3", None])
def test_the_action_passes_over_a_python_that_is_too_old(tmp_path, place):
    programs = {"bin/python3": OLD_PYTHON, "cache/Python/3.10.1/x64/bin/python3": OLD_PYTHON}
    if place:
        programs[place] = NEW_PYTHON
    support.write_files(tmp_path, programs)
    for program in programs:
        (tmp_path / program).chmod(0o755)
    for name in ("bash", "chmod"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    runner = {"PATH": f"{tmp_path}/bin", "RUNNER_TOOL_CACHE": f"{tmp_path}/cache"}
    runner["GITHUB_ACTION_PATH"] = str(support.REPOSITORY)
    step = yaml.safe_load((support.REPOSITORY / "action.yml").read_text())["runs"]["steps"][0]["run"]
    done = subprocess.run(["bash", "-ec", step], cwd=tmp_path, env=runner, capture_output=True, text=True)
    if place:
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "installed").read_text().split() == ["install", "--quiet", str(support.REPOSITORY)]
    else:
        assert (done.returncode, "actions/setup-python" in done.stderr) == (125, True)


def test_the_workflow_leaves_the_rigs_to_the_script_that_knows_them():
    steps = yaml.safe_load((support.REPOSITORY / ".github/workflows/test.yml").read_text())["jobs"]["test"]["steps"]
    assert ".ci/run" in steps[-1]["run"]
    assert not any(".ci/rigs" in step.get("run", "") for step in steps)
