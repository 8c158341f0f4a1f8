"""An agent's rules on what it may run. "Always allow" saves a whole command as one, with any token in it. No I/O.

A rule that denies or asks passes as it is, since the agent could do more without it. Any other passes only if
screening would change nothing. Otherwise it is left out whole, which at worst makes the agent ask again.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import settings
from .screening import screened

SUFFIXES = (".rules", ".toml")
MAX_BYTES = 4 << 20  # This is room for tens of thousands of rules. Their syntax tree is far larger.
_RESTRICTING = ("deny", "forbidden", "ask", "ask_user", "prompt")
_STARLARK_RULES = ("prefix_rule", "network_rule", "host_executable")
_STARLARK_NOTES = ("justification", "match", "not_match")  # A rule decides the same without these.
_TOML_LISTS = ("rule", "safety_checker")


class Screened(NamedTuple):
    content: bytes
    is_whole: bool


def screened_file(path: str, text: str) -> Screened:
    """The file is written anew, without its comments. Raises ValueError, whose words quote nothing of it."""
    try:
        if path.endswith(".toml"):
            return _screened_toml(path, text)
        return _screened_starlark(text)
    except (SyntaxError, RecursionError, MemoryError):  # Python's parser raises the last for deep nesting.
        raise ValueError("it is not a valid file of rules") from None


def screened_table(value: object) -> object:
    """Of a table from patterns to decisions, or to further such tables. The order stays, since the last match wins."""
    if not isinstance(value, dict):
        return screened(value)
    kept = {}
    for pattern, decision in value.items():
        public = screened_table(decision)
        if _restricts(public) or _is_public(pattern):
            kept[pattern] = public
    return kept


def _restricts(decision: object) -> bool:
    if isinstance(decision, dict):
        return any(_restricts(each) for each in decision.values())
    return decision in _RESTRICTING


def _is_public(value: object) -> bool:
    if isinstance(value, str) and "\\" in value:
        # In a regular expression, escapes would hide that `\-\-password` is a flag.
        unescaped = value.replace("\\", "")
        return screened(value) == value and screened(unescaped) == unescaped
    return screened(value) == value


def _screened_toml(path: str, text: str) -> Screened:
    table = settings.parse(path, text)
    kept = {}
    is_whole = True
    for name in _TOML_LISTS:
        rules = table.get(name, [])
        if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
            raise ValueError(f"its `{name}` is not a list of tables")
        passing = [rule for rule in rules if _toml_rule_passes(rule)]
        if passing:
            kept[name] = passing
        if len(passing) < len(rules):
            is_whole = False
    return Screened(settings.render(path, kept), is_whole)


def _toml_rule_passes(rule: dict[str, Any]) -> bool:
    if _restricts(rule.get("decision")):
        return True
    return _is_public(rule) and all(_is_public(value) for value in rule.values())


def _screened_starlark(text: str) -> Screened:
    """Starlark's syntax is a part of Python's. Nothing is run."""
    statements = ast.parse(text).body
    calls = {statement: call for statement in statements if (call := _literal_rule(statement))}
    # Variables, loops and functions depend on each other, so they pass or stay out together.
    computed = [value for statement in statements if statement not in calls for value in _literals(statement)]
    computed_passes = any(map(_restricts, computed)) or all(map(_is_public, computed))
    lines = []
    for statement in statements:
        passes = computed_passes
        if call := calls.get(statement):
            call.keywords = [each for each in call.keywords if not _is_private_note(each)]
            passes = _starlark_rule_passes(call)
        if passes:
            lines.append(ast.unparse(statement) + "\n")
    return Screened("".join(lines).encode(), len(lines) == len(statements))


def _literal_rule(statement: ast.stmt) -> ast.Call | None:
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return None
    call = statement.value
    names = [node.id for node in ast.walk(call) if isinstance(node, ast.Name)]
    if len(names) == 1 and names[0] in _STARLARK_RULES and all(each.arg for each in call.keywords):
        return call
    return None


def _is_private_note(keyword: ast.keyword) -> bool:
    return keyword.arg in _STARLARK_NOTES and not all(map(_is_public, _literals(keyword)))


def _starlark_rule_passes(call: ast.Call) -> bool:
    # The pattern comes first, and a decision may follow it without its name.
    decisions = [*call.args[1:], *(each.value for each in call.keywords if each.arg == "decision")]
    if any(_restricts(value) for decision in decisions for value in _literals(decision)):
        return True
    return all(map(_is_public, _literals(call)))


def _literals(tree: ast.AST) -> Iterator[object]:
    """Each constant, and each list's constants together, as the arguments of a command."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            yield node.value
        elif isinstance(node, ast.List | ast.Tuple):
            yield list(_arguments(node))


def _arguments(node: ast.AST) -> Iterator[object]:
    if isinstance(node, ast.Constant):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _arguments(child)
