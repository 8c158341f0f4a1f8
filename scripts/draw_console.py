"""Makes docs/console.png from a real server. It needs what tests/server/test_console.py does.

Usage: python -m scripts.draw_console. It takes a quarter of an hour, since the plots show that much.
"""

import shutil
import tempfile
import time
from pathlib import Path

from tests.server.console.scene import browse, scene, start, token_of

with tempfile.TemporaryDirectory() as directory, scene(Path(directory)) as made, made.server.admin() as admin:
    for number in range(2, 5):
        time.sleep(260)
        start(made.clients["acme"], made.paths["acme"][number], f"head -c {number * 6}M /dev/zero >/tmp/a; sleep 900")
    start(made.clients["globex"], made.runaway, "head -c 60M /dev/zero | tee /tmp/a >out; while :; do :; done")
    time.sleep(100)
    wanted = {"pages": ["Overview"], "looks": [(1360, 1000, "light")]}
    browse("pictures.py", made.server, token=token_of(admin), directory=directory, **wanted)
    shutil.copy(f"{directory}/Overview-1360-light.png", Path(__file__).parents[1] / "docs/console.png")
