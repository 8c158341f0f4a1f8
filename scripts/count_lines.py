"""Prints the lines of code in the files and folders given: no blank lines, comments or docstrings."""

import ast
import sys
from pathlib import Path


def lines_of_code(file: Path) -> int:
    source = file.read_text()
    texts = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr))
    docstrings = (node for node in texts if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str))
    skipped = {number for node in docstrings for number in range(node.lineno, node.end_lineno + 1)}
    numbered = enumerate(map(str.strip, source.splitlines()), 1)
    return sum(bool(line) and not line.startswith("#") and number not in skipped for number, line in numbered)


if __name__ == "__main__":
    paths = map(Path, sys.argv[1:])
    print(sum(lines_of_code(file) for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])))
