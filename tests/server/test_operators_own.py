"""A server that offers an agent's preset lends its tenants nothing of the operator's own."""

import json

from sandbox import SyncSandbox
from sandbox._server.settings import load_settings
from tests.support import write_files


def test_the_stored_login_and_the_set_up_stay_out(workspace, home, monkeypatch, tmp_path):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    login = {"claudeAiOauth": {"accessToken": "made-up-token-0123456789", "expiresAt": 4102444800000}}
    write_files(home, {".claude/.credentials.json": json.dumps(login), ".claude/CLAUDE.md": "personal"})
    offered = load_settings(["claude"], [], tmp_path / "workspaces", None, None, True).policies["claude"]

    def found(policy):
        with SyncSandbox(workspace, policy) as box:
            return box.run(
                "echo ${CLAUDE_CODE_OAUTH_TOKEN:+login}; grep -o personal ~/.claude/CLAUDE.md"
            ).stdout.split()

    assert found(offered) == []
    assert found("claude") == ["login", "personal"]
