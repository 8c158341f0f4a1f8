"""A person's set-up for each agent. It holds markers that the model should see, and tokens that must stay outside."""

import json

from tests.agents.model import SEARCH, TESTS

TOKEN = "made-up-9876543210-real"  # The scripted task searches the sandbox for this too.
SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {"tools": [{"name": "marker_tool", "description": "A tool.", "inputSchema": {"type": "object"}}]}
    if request["method"] == "initialize":
        result = {"protocolVersion": request["params"]["protocolVersion"], "capabilities": {"tools": {}}}
        result |= {"serverInfo": {"name": "marker", "version": "1"}, "instructions": "It has marker_tool."}
    answer = {"result": result}
    if request["method"] not in ("initialize", "tools/list"):
        answer = {"error": {"code": -32601, "message": "There is no such method."}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""
COMMAND = ["sh", "-c", "exec python3 ~/{}/skills/marker-skill/server.py", "--token", TOKEN]
SUBAGENT = "---\nname: helper\ndescription: marker-subagent\n---\nHelp.\n"


def skill(folder):
    return {
        f"{folder}/skills/marker-skill/SKILL.md": "---\nname: marker-skill\ndescription: A skill.\n---\nDo it.\n",
        f"{folder}/skills/marker-skill/server.py": SERVER,
        f"{folder}/skills/marker-skill/.env": f"TOKEN={TOKEN}\n",
    }


def command(folder):
    return [word.format(folder) for word in COMMAND]


def server(folder):
    return {"command": "sh", "args": command(folder)[1:], "env": {"TOKEN": TOKEN}}


FILES = {
    "claude": {
        **skill(".claude"),
        ".claude/CLAUDE.md": "marker-instruction\n@~/notes/more.md\n",
        "notes/more.md": "marker-import\n",
        ".claude/agents/helper.md": SUBAGENT,
        ".claude/commands/mine.md": "---\ndescription: marker-command\n---\nDo it.\n",
        ".claude/rules/mine.md": "marker-rule\n",
        ".claude/settings.json": json.dumps(
            {
                "model": "marker-model",
                "sandbox": {"enabled": True, "failIfUnavailable": True},
                "apiKeyHelper": f"echo {TOKEN}",
                "env": {"TOKEN": TOKEN},
                "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hook-ran"}]}]},
            }
        ),
        ".claude.json": json.dumps({"primaryApiKey": TOKEN, "mcpServers": {"mine": server(".claude")}}),
    },
    "codex": {
        **skill(".agents"),
        ".codex/AGENTS.md": "marker-instruction\n",
        ".codex/agents/helper.toml": 'name = "helper"\ndescription = "marker-subagent"\n'
        'developer_instructions = "Help."\n',
        ".codex/config.toml": 'model = "marker-model"\nsandbox_mode = "workspace-write"\n'
        '[mcp_servers.mine]\ncommand = "sh"\nrequired = true\n'
        f'args = {json.dumps(command(".agents")[1:])}\nenv.TOKEN = "{TOKEN}"\n',
    },
    "gemini": {
        **skill(".gemini"),
        ".gemini/GEMINI.md": "marker-instruction\n@./more.md\n",
        ".gemini/more.md": "marker-import\n",
        ".gemini/agents/helper.md": SUBAGENT,
        ".gemini/.env": f"TOKEN={TOKEN}\n",
        ".gemini/settings.json": "// It allows comments.\n"
        + json.dumps(
            {
                "model": {"name": "gemini-2.5-pro"},
                "tools": {"sandbox": "docker"},
                "security": {
                    "toolSandboxing": True,
                    "auth": {"selectedType": "gemini-api-key"},
                    "folderTrust": {"enabled": False},
                },
                "mcpServers": {"mine": server(".gemini")},
            }
        ),
    },
    "opencode": {
        **skill(".config/opencode"),
        ".config/opencode/AGENTS.md": "marker-instruction\n",
        "notes/more.md": "marker-import\n",
        ".config/opencode/agents/helper.md": SUBAGENT,
        ".config/opencode/opencode.jsonc": "// It allows comments.\n"
        + json.dumps(
            {
                "model": "anthropic/claude-sonnet-4-5",
                "instructions": ["~/notes/more.md"],
                "permission": {"external_directory": "allow"},
                "provider": {"other": {"options": {"apiKey": TOKEN}}},
                "mcp": {"mine": {"type": "local", "command": command(".config/opencode"), "environment": {"A": TOKEN}}},
            }
        ),
    },
    "aider": {
        "notes/conventions.md": "marker-instruction\n",
        ".aider.conf.yml": "model: anthropic/claude-sonnet-4-5\nread: ~/notes/conventions.md\nauto-commits: false\n"
        f"auto-test: true\ntest-cmd: {json.dumps(f'{TESTS}; {SEARCH}')}\nopenai-api-key: {TOKEN}\n",
    },
}
MARKERS = {
    "claude": ["-import", "-skill", "-subagent", "-command", "-rule", "-model", "_tool"],
    "codex": ["-skill", "-subagent", "-model", "_tool"],
    "gemini": ["-import", "-skill", "-subagent", "_tool"],
    "opencode": ["-import", "-skill", "-subagent", "_tool"],
    "aider": [],
}


def missing(agent, sent):
    """What the agent should have sent to the model, and has not."""
    expected = ["marker-instruction", "sandbox allow HOST", *(f"marker{each}" for each in MARKERS[agent])]
    return [each for each in expected if each not in sent]
