"""A scripted Deep Agent, and what its backend makes of the policy."""

import os

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from sandbox import SyncSandbox
from sandbox.adapters.deepagents import WorkspaceSandboxBackend

PLACE = os.environ["PLACE"]


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def calling(name, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": name}])


is_remote = PLACE.startswith("http")
with SyncSandbox.remote(PLACE, token=os.environ["SANDBOX_TOKEN"]) if is_remote else SyncSandbox(None, PLACE) as box:
    backend = WorkspaceSandboxBackend(box)
    steps = [
        calling("write_file", file_path="/tmp/sum.py", content="print(6 + 7)\n"),
        calling("edit_file", file_path="/tmp/sum.py", old_string="+", new_string="*"),
        calling("execute", command="python3 /tmp/sum.py"),
        AIMessage("finished"),
    ]
    agent = create_deep_agent(model=Scripted(messages=iter(steps)), backend=backend)
    messages = agent.invoke({"messages": "Multiply."})["messages"]
    assert messages[-2].text.startswith("42\n"), messages

    late = backend.execute("echo begun; sleep 100", timeout=3)
    assert (late.exit_code, late.output) == (124, "begun\n[The command was killed after 3 seconds.]\n"), late
    refused = backend.execute("git push")
    assert refused.exit_code == 126 and "git push" in refused.output, refused
    # A notice must not spoil what a file tool parses, nor be lost.
    box.notify("Something was held.")
    assert backend.read("/tmp/sum.py").error is None
    assert is_remote or backend.execute("true").output == "[Something was held.]\n"
print("done")
