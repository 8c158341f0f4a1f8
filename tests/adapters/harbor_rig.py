"""Real Harbor, from .ci/rigs/harbor. It calls home, so it runs in a network namespace with no route out."""

import os
import shutil

from tests import support

VENV = support.RIGS / "harbor" / "venv"
NO_ROUTE_OUT = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
# The rig may have been installed from another checkout.
ENV = {"PYTHONPATH": str(support.REPOSITORY), "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def require():
    support.require("docker")
    if not (VENV.parent / "installed").exists():
        support.missing("Harbor (.ci/rigs/harbor installs it)")
    if os.geteuid():
        support.missing("root, for a network namespace")


def activation():
    require()
    return f". {VENV}/bin/activate"


def copy_examples(folder):
    """With an image that the test engine has."""
    shutil.copytree(support.REPOSITORY / "examples" / "harbor", folder)
    for recipe in folder.rglob("Dockerfile"):
        recipe.write_text(recipe.read_text().replace("python:3.13-slim", support.DEBIAN))
