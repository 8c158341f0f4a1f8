"""Paths from the root of a tree, as text. They have no leading slash, and "" is the root itself. No I/O."""


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def ancestors(path: str) -> list[str]:
    """The directories above a path, outermost first, without the root."""
    found = []
    slash = path.find("/")
    while slash >= 0:
        found.append(path[:slash])
        slash = path.find("/", slash + 1)
    return found


def ancestors_and_self(path: str) -> list[str]:
    return ancestors(f"{path}/")


def is_below(path: str, top: str) -> bool:
    """Whether `path` is `top` or lies in it."""
    return not top or path == top or path.startswith(f"{top}/")
