"""A pydantic-ai agent that works in a sandbox. Its model is scripted, so it needs no key."""

import tempfile

import anyio
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from sandbox import Sandbox
from sandbox.adapters.pydantic_ai import SandboxBackend, SandboxToolset

SCRIPT = [
    ("write_file", {"path": "greet.sh", "content": "echo hello from the sandbox\n"}),
    ("bash", {"command": "sh greet.sh"}),
    ("read_file", {"path": "/etc/passwd"}),  # refused: it is outside the workspace
    ("list_files", {}),
]


def scripted(messages, info) -> ModelResponse:
    """Makes each call in turn, then repeats what came back. Put a real model's name in its place."""
    results = [str(part.content) for message in messages for part in message.parts if part.part_kind == "tool-return"]
    if len(results) < len(SCRIPT):
        return ModelResponse([ToolCallPart(*SCRIPT[len(results)])])
    return ModelResponse([TextPart("\n".join(results))])


async def list_files(ctx: RunContext) -> str:
    """A tool of your own reaches the sandbox through `ctx.workspace`."""
    return "Files: " + ", ".join(entry.name for entry in await ctx.workspace.list_dir("."))


async def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        async with Sandbox(directory) as box:
            agent = Agent(FunctionModel(scripted), toolsets=[SandboxToolset(box)], tools=[list_files])
            result = await agent.run("Write a greeting and run it.", workspace=SandboxBackend(box))
            print(result.output)


if __name__ == "__main__":
    anyio.run(main)
