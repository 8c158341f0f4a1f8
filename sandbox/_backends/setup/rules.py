"""An agent's rules on what it may run. "Always allow" saves a whole command as one, with any token in it. No I/O.

A rule that denies or asks always passes, since the agent could do more without it, but is cut off before a credential.
Where the later or the higher rule wins, a wider rule that asks could overrule one that denies, so there it denies too.
Any other rule passes only if screening would change nothing. Otherwise it is left out whole, which at worst makes the
agent ask again.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..addresses import WITHHELD
from . import credentials, settings, widening
from .screening import screened

SUFFIXES = (".rules", ".toml")
MAX_BYTES = 4 << 20  # This is room for tens of thousands of rules. Their syntax tree is far larger.
_RESTRICTING = ("deny", "forbidden", "ask", "ask_user", "prompt")
_STARLARK_RULES = ("prefix_rule", "network_rule", "host_executable")
_STARLARK_NOTES = ("justification", "match", "not_match")  # A rule decides the same without these.
_STARLARK_EXAMPLES = ("match", "not_match")  # Codex refuses a rule that disagrees with these.
_TOML_LISTS = ("rule", "safety_checker")
_TOML_CONDITIONS = {
    "commandPrefix": widening.prefix,
    "commandRegex": widening.regular_expression,
    "argsPattern": widening.regular_expression,
}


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
    kept: dict[object, object] = {}
    for pattern, decision in value.items():
        public = screened_table(decision)
        if _restricts(public):
            wider = widening.glob(pattern) if isinstance(pattern, str) else pattern
            if wider != pattern:
                pattern, public = wider, "deny"
        elif not _is_public(pattern):
            continue
        kept.pop(pattern, None)  # A pattern that comes again must take the later place.
        kept[pattern] = public
    return kept


def widened_list(value: object) -> object:
    """Of a list of rules that deny or ask, each as `Tool(pattern)`."""
    if isinstance(value, list):
        return [widened_list(each) for each in value]
    if isinstance(value, str):
        return widening.tool_rule(value)
    return screened(value)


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
        passing = [public for rule in rules if (public := _public_toml_rule(rule))]
        if passing:
            kept[name] = passing
        if passing != rules:
            is_whole = False
    return Screened(settings.render(path, kept), is_whole)


def _public_toml_rule(rule: dict[str, Any]) -> dict[str, Any] | None:
    if not _restricts(rule.get("decision")):
        return rule if _is_public(rule) and all(map(_is_public, rule.values())) else None
    public: dict[str, Any] = credentials.replaced_within(rule)
    for key, widen in _TOML_CONDITIONS.items():
        given = rule.get(key, [])
        patterns = [str(each) for each in given] if isinstance(given, list) else [str(given)]
        wider = [widen(pattern) for pattern in patterns]
        if wider == patterns:
            continue
        public["decision"] = "deny"
        public[key] = wider if isinstance(given, list) else wider[0]
        if not all(wider):
            del public[key]
    return public


def _screened_starlark(text: str) -> Screened:
    """Starlark's syntax is a part of Python's. Nothing is run."""
    statements = ast.parse(text).body
    calls = {statement: call for statement in statements if (call := _literal_rule(statement))}
    # Variables, loops and functions depend on each other, so they pass or stay out together.
    computed = [value for statement in statements if statement not in calls for value in _literals(statement)]
    computed_passes = any(map(_restricts, computed)) or all(map(_is_public, computed))
    lines = []
    is_whole = True
    for statement in statements:
        passes = computed_passes
        if call := calls.get(statement):
            call.keywords = [each for each in call.keywords if not _is_private_note(each)]
            passes = _starlark_rule_passes(call)
        if not passes:
            is_whole = False
            continue
        written = ast.unparse(statement)
        if call:
            _widen_starlark_rule(call)
        _withhold_constants(statement)
        public = ast.unparse(statement)
        is_whole = is_whole and public == written
        lines.append(public + "\n")
    return Screened("".join(lines).encode(), is_whole)


def _widen_starlark_rule(call: ast.Call) -> None:
    for pattern in [*call.args[:1], *(each.value for each in call.keywords if each.arg == "pattern")]:
        if not isinstance(pattern, ast.List):
            continue
        private = _private_words(pattern)
        for index, element in enumerate(pattern.elts):
            # A pattern cannot be empty, so a credential in its first word is only replaced.
            if index > 0 and any(node in private for node in ast.walk(element)):
                del pattern.elts[index:]
                call.keywords = [each for each in call.keywords if each.arg not in _STARLARK_EXAMPLES]
                break


def _withhold_constants(statement: ast.stmt) -> None:
    """There is no telling what a computed rule makes of a list, so that cannot be cut."""
    for node in ast.walk(statement):
        if isinstance(node, ast.List | ast.Tuple | ast.Constant):
            for word in _private_words(node):
                word.value = WITHHELD


def _private_words(tree: ast.AST) -> set[ast.Constant]:
    """The strings are read as one command, since a flag in one may announce a password in the next."""
    words = [word for word in _constants(tree) if isinstance(word.value, str)]
    spans = credentials.in_command(" ".join(str(word.value) for word in words))
    private = set()
    position = 0
    for word in words:
        after = position + len(str(word.value))
        if any(start < after and end > position for start, end in spans):
            private.add(word)
        position = after + 1
    return private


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
            yield [word.value for word in _constants(node)]


def _constants(node: ast.AST) -> Iterator[ast.Constant]:
    if isinstance(node, ast.Constant):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _constants(child)
