"""Cuts a rule that denies or asks off before its first credential, in each syntax that agents have. No I/O.

What is left matches all that the rule did, and more. A rule without a credential comes back as it is.
"""

import re

from .credentials import in_command

# Such as `Bash(git push *)`, alone or in a list of them.
_TOOL_RULE = re.compile(r"\b(\w++)\(((?:[^()]|\([^()]*+\))*+)\)")
_TOOLS_WITH_PREFIXES = ("run_shell_command", "ShellTool")  # Gemini CLI's, which know no wildcard.


def glob(pattern: str) -> str:
    spans = in_command(pattern)
    if not spans:
        return pattern
    # To Claude Code, a final `:*` means that a space must follow.
    return pattern[: spans[0][0]].rstrip(":\\") + "*"


def prefix(command: str) -> str:
    """A prefix is matched by whole words."""
    spans = in_command(command)
    if not spans:
        return command
    return command[: spans[0][0]].rpartition(" ")[0].rstrip()


def regular_expression(pattern: str) -> str:
    """It is empty, and so matches anything, where a cut would lose an alternative or leave a bracket open."""
    atoms = re.findall(r"(?s)\\s[+*]?|\\.|.", pattern)
    spans = in_command("".join(" " if atom.startswith(r"\s") else atom[-1] for atom in atoms))
    if not spans:
        return pattern
    kept = atoms[: spans[0][0]]
    is_open = any(kept.count(opening) != kept.count(closing) for opening, closing in ("()", "[]", "{}"))
    return "" if is_open or "|" in atoms else "".join(kept)


def tool_rule(rule: str) -> str:
    tool, bracket, pattern = rule.removesuffix(")").partition("(")
    cut = prefix(pattern) if tool in _TOOLS_WITH_PREFIXES else glob(pattern)
    if cut == pattern:
        return rule
    return f"{tool}{bracket}{cut})" if cut else tool


def tool_rules(text: str) -> str:
    return _TOOL_RULE.sub(lambda found: tool_rule(found[0]), text)
