"""Tool modules for tests to load."""

from sandbox import Sandbox
from tests.support import REPOSITORY

EXAMPLES = REPOSITORY / "examples" / "tools"


def source(name, returns="'ok'", before=""):
    return f"""{before}
from sandbox import tool

def factory(api):
    @tool
    def {name}() -> str:
        return {returns}
    return {name}
"""


def marking(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


async def custom_tools(workspace, policy="trusted", **options):
    """What each custom tool of a new sandbox answers."""
    async with Sandbox(workspace, policy, **options) as box:
        names = [each.name for each in box.tools if each.execute.__module__ == "sandbox._tools.tool"]
        return {name: (await box.call(name)).text for name in names}
