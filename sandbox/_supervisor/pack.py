"""Copy the running interpreter, with only what the supervisor needs, into a directory that runs in any Linux image.

Run as `python -I -S pack.py DIRECTORY [FILES.json]`. `command` starts the result. FILES.json names further files by
their place in the directory, and brings the whole standard library with them.
"""

import os
import sys

_INSIDE_MODULES = """
    sandbox._inside.files sandbox._inside.tools sandbox._checkpoints.history sandbox._workspace.walk
    sandbox._protection.survey sandbox._views.trees anyio._backends._asyncio re2 chardet
    bz2 lzma ssl sqlite3 uuid decimal csv pyexpat
"""


def command(directory: str, boot: str, flags: tuple[str, ...]) -> list[str]:
    loader = [f"{directory}/bin/sandbox", "--library-path", f"{directory}/lib"]
    return [*loader, f"{directory}/bin/interpreter", *flags, "-c", boot, directory]


def _loaded_libraries() -> list[str]:
    """By the names that the loader found them under, which are the names it will look for again."""
    import ctypes

    names: list[str] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def note(header: list[bytes | None], size: int, data: None) -> int:
        names.append(os.fsdecode(header[1] or b""))
        return 0

    ctypes.CDLL(None).dl_iterate_phdr(note, None)
    return [name for name in names[1:] if os.path.isabs(name)]


def _add_everything(target: str, standard: str, listing: str) -> None:
    """What the programs of `_inside` import gets compiled, since the directory will be read-only."""
    import json
    import py_compile
    import shutil

    unused = (
        "test",
        "idlelib",
        "tkinter",
        "turtledemo",
        "ensurepip",
        "lib2to3",
        "pydoc_data",
        "config-*",
        "*-packages",
    )
    library = os.path.dirname(os.path.realpath(json.__path__[0]))
    shutil.copytree(
        library,
        standard,
        ignore=shutil.ignore_patterns("__pycache__", "*.a", "_test*", *unused),
        ignore_dangling_symlinks=True,
    )
    with open(listing) as file:
        for name, source in json.load(file).items():
            os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
            shutil.copyfile(source, f"{target}/{name}")
    sys.path.append(target)
    for name in _INSIDE_MODULES.split():
        try:
            __import__(name)
        except ImportError:
            if name.startswith("sandbox"):
                raise
    for module in list(sys.modules.values()):
        path = os.path.realpath(getattr(module, "__file__", None) or "/").replace(f"{library}/", f"{standard}/")
        if path.endswith(".py") and path.startswith(os.path.realpath(target)):
            py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)


def _pack(target: str, listing: str | None = None) -> None:
    sys.dont_write_bytecode = True
    os.umask(0o022)
    standard = f"{target}/{sys.platlibdir}/python{sys.version_info[0]}.{sys.version_info[1]}"
    standard += "t" * ("t" in sys.abiflags)
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # From 3.13, `python -c` imports linecache.
    for name in ("_supervisor.main", "linecache", "encodings.ascii", "encodings.latin_1", "encodings.utf_8"):
        __import__(name)
    modules = {name: getattr(module, "__file__", None) for name, module in sys.modules.items() if name != "__main__"}
    if listing:
        _add_everything(target, standard, listing)
        modules = {name: file for name, file in modules.items() if name.startswith("_supervisor")}
    extensions = {getattr(module, "__file__", None) for module in sys.modules.values()}
    libraries = [path for path in _loaded_libraries() if path not in extensions and not path.startswith(target)]
    import py_compile
    import shutil

    def copy(source: str, destination: str) -> None:
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        shutil.copyfile(source, destination)
        os.chmod(destination, 0o755)

    os.makedirs(f"{standard}/lib-dynload", exist_ok=True)
    copy(os.path.realpath(sys.executable), f"{target}/bin/interpreter")
    for path in libraries:
        name = os.path.basename(path)
        copy(path, f"{target}/bin/sandbox" if name.startswith(("ld-", "ld64")) else f"{target}/lib/{name}")
    for name, file in modules.items():
        if file and file.endswith(".so"):
            copy(file, f"{standard}/lib-dynload/{os.path.basename(file)}")
        elif file and file.endswith(".py") and name != "os.path":
            stem = name.replace(".", "/") + "/__init__" * file.endswith("/__init__.py")
            compiled = f"{target if name.startswith('_supervisor') else standard}/{stem}.pyc"
            py_compile.compile(file, compiled, dfile=stem + ".py", doraise=True)
            os.chmod(compiled, 0o644)


if __name__ == "__main__":
    _pack(*sys.argv[1:])
