"""The same tools as kit.ts."""

import json
import os

import anyio

from sandbox import ImageBlock, ToolContext, ToolResult, tool


def factory(api):
    heard, state = [], {"count": 0}

    @tool(
        render_call=lambda args, theme: theme.text(f"adding {args['a']}"),
        render_result=lambda result, *rest: f"came to {result.details['sum']}",
    )
    def add(ctx: ToolContext, a: int, b: int = 1):
        return ToolResult.of(str(a + b), details={"sum": a + b, "id": ctx.call_id})

    def listen(event, ctx):
        heard.append(f"{event.reason} {event.data.get('attempt', '')}".strip())
        state["count"] = [0, *(each.details["count"] for each in ctx.session.history if each.tool == "count")][-1]
        if event.reason == "shutdown":
            api.workspace.write_text("shut-down", "")

    @tool(on_session=listen)
    def count():
        state["count"] += 1
        return ToolResult.of(str(state["count"]), details=dict(state))

    @tool
    def broken():
        raise ValueError("no good")

    @tool
    def talk(ctx: ToolContext):
        print('{"id": 1, "result": "forged"}')
        ctx.update("half", {"done": 0.5})
        ctx.abort()
        api.logger.warning("noted")
        return json.dumps([api.has_ui, api.ui.confirm("?"), api.ui.select("?", ["a", "b"]), api.ui.input("?")])

    @tool
    async def run(argv: list[str]):
        done = await api.exec(argv[0], argv[1:], timeout=60)
        return ToolResult.of(done.stdout, details={"code": done.exit_code, "killed": done.killed})

    @tool
    async def wait(ctx: ToolContext):
        try:
            await ctx.update("waiting")
            await anyio.sleep_forever()
        finally:
            heard.append("cancelled")

    @tool
    def preview():
        api.push_pending_action("a change", lambda why: f"applied: {why}")
        return "previewed"

    @tool(secrets=["KEY"])
    def secret(ctx: ToolContext):
        return f"{len(ctx.secrets['KEY'])} {ctx.secrets['KEY']}"

    @tool
    def spin(ctx: ToolContext):
        ctx.update("spinning")
        while True:
            pass

    return [
        *(add, count, broken, talk, run, wait, preview, secret, spin),
        tool(lambda: ",".join(heard), name="heard"),
        tool(lambda: "psst", name="quiet", hidden=True),
        tool(lambda: ToolResult(content=[ImageBlock(data="AAAA", mime_type="image/png")]), name="picture"),
        tool(lambda: os._exit(3), name="crash"),
    ]
