"""A sandbox client for the OpenAI Agents SDK.

What it promises. Each session is one sandbox, here or on a server. Its policy is the client's: nothing in a saved
state can choose one. A manifest that asks for a mount is refused.

How it works. `client` makes and resumes sessions. `session` turns the SDK's commands and file calls into ours.
`terminals` runs the commands that outlast one tool call as jobs. `archives` packs and unpacks the workspace, by tar
inside the sandbox, so no archive is ever unpacked on the host.

Why a resumed session is a new sandbox. A sandbox ends with its owner, and the SDK deletes it after each run anyway.
So the files come from the SDK's snapshot.
"""

try:
    import agents.sandbox  # noqa: F401
except ImportError as error:
    raise ImportError(f"{error}. Install the extra: pip install 'workspace-sandbox[openai-agents]'") from None

from .client import WorkspaceSandboxClient, WorkspaceSandboxClientOptions

__all__ = ["WorkspaceSandboxClient", "WorkspaceSandboxClientOptions"]
