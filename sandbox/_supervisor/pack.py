"""Copy the running interpreter, with only what the supervisor needs, into a directory that runs in any Linux image.

Run as `python -I -S pack.py DIRECTORY`. `command` starts the result.
"""

import os
import sys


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


def _pack(target: str) -> None:
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # From 3.13, `python -c` imports linecache.
    for name in ("_supervisor.main", "linecache", "encodings.ascii", "encodings.latin_1", "encodings.utf_8"):
        __import__(name)
    modules = {name: getattr(module, "__file__", None) for name, module in sys.modules.items() if name != "__main__"}
    libraries = [path for path in _loaded_libraries() if path not in modules.values()]
    import py_compile
    import shutil

    def copy(source: str, destination: str) -> None:
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        shutil.copyfile(source, destination)
        os.chmod(destination, 0o755)

    os.umask(0o022)
    standard = f"{target}/{sys.platlibdir}/python{sys.version_info[0]}.{sys.version_info[1]}"
    standard += "t" * ("t" in sys.abiflags)
    os.makedirs(f"{standard}/lib-dynload")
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
    _pack(sys.argv[1])
