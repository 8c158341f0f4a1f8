import os
import subprocess
import sys

import pytest

from tests import support


def run_example(name, tmp_path, **env):
    (tmp_path / "tmp").mkdir()
    own = {"TMPDIR": str(tmp_path / "tmp"), "XDG_DATA_HOME": str(tmp_path / "data")}
    command = [sys.executable, support.REPOSITORY / "examples" / name]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | own | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list((tmp_path / "tmp").glob("sandbox-*"))
    return done.stdout


def test_the_pydantic_ai_agent(tmp_path):
    output = run_example("pydantic_ai_agent.py", tmp_path)
    assert "hello from the sandbox" in output
    assert "outside the workspace" in output
    assert "Files: greet.sh" in output


@pytest.mark.parametrize("where", ["default", "docker"])
def test_the_inspect_eval_finds_the_provider_by_name(tmp_path, where):
    env = {} if where == "default" else {"SANDBOX_POLICY": str(support.policy_file(tmp_path, where))}
    assert "accuracy: 1.0" in run_example("inspect_eval.py", tmp_path, **env)
