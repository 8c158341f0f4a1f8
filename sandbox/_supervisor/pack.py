"""Copy the running interpreter, with only what the supervisor needs, into a directory that runs in any Linux image.

Run it as `python -I -S pack.py DIRECTORY [FILES.json]`. `command` starts the result. FILES.json maps places in
the directory to further files to put there, and brings the whole standard library with them.

What the supervisor needs is found by importing it, and then listing the modules and shared libraries of this
very process. So this file imports its own tools only inside functions, after that list has been taken.
"""

import os
import sys

# What the programs of `sandbox._inside` import, at their start or later.
_INSIDE_MODULES = """
    sandbox._inside.files sandbox._inside.tools sandbox._checkpoints.history sandbox._workspace.walk
    sandbox._protection.discovery sandbox._views.secrets
    sandbox._policy.git_pattern anyio._backends._asyncio re2 chardet
    bz2 lzma ssl sqlite3 uuid decimal csv pyexpat
"""
# From 3.13, `python -c` imports linecache.
_SUPERVISOR_MODULES = (
    "_supervisor.main",
    "_supervisor.entrypoint",
    "_supervisor.execs",
    "_supervisor.keeping",
    "linecache",
    "encodings.ascii",
    "encodings.latin_1",
    "encodings.utf_8",
)
_LEFT_OUT_OF_STANDARD_LIBRARY = (
    "__pycache__",
    "*.a",
    "_test*",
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


def command(directory: str, boot: str, flags: tuple[str, ...]) -> list[str]:
    """`bin/sandbox` is the host's dynamic loader. Starting through it keeps the image's libraries out."""
    loader = [f"{directory}/bin/sandbox", "--library-path", f"{directory}/lib"]
    return [*loader, f"{directory}/bin/interpreter", *flags, "-c", boot, directory]


def _pack(target: str, listing: str | None = None) -> None:
    sys.dont_write_bytecode = True
    os.umask(0o022)  # The container's user may be any.
    standard_library = f"{target}/{sys.platlibdir}/python{sys.version_info.major}.{sys.version_info.minor}"
    if "t" in sys.abiflags:  # A free-threaded build.
        standard_library += "t"

    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    for name in _SUPERVISOR_MODULES:
        __import__(name)
    modules = _loaded_modules()
    copies = {}
    if listing:
        copies = _add_everything(target, standard_library, listing)
        modules = {name: file for name, file in modules.items() if name.startswith("_supervisor")}
    extensions = set(_loaded_modules().values())
    libraries = [path for path in _loaded_libraries() if path not in extensions]
    libraries = [path for path in libraries if os.path.realpath(path) not in copies]

    os.makedirs(f"{standard_library}/lib-dynload", exist_ok=True)
    _copy_executable(os.path.realpath(sys.executable), f"{target}/bin/interpreter")
    for path in libraries:
        name = os.path.basename(path)
        if name.startswith(("ld-", "ld64")):
            _copy_loader(path, f"{target}/bin/sandbox")
        else:
            _copy_executable(path, f"{target}/lib/{name}")
    for name, file in modules.items():
        if file.endswith(".so"):
            _copy_executable(file, f"{standard_library}/lib-dynload/{os.path.basename(file)}")
        elif file.endswith(".py") and name != "os.path":  # That is only another name of posixpath.
            root = target if name.startswith("_supervisor") else standard_library
            _compile_module(name, file, root)


def _loaded_modules() -> dict[str, str]:
    """The file of each imported module that has one."""
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None)
        if file and name != "__main__":
            files[name] = file
    return files


def _loaded_libraries() -> list[str]:
    """By the names that the loader found them under, which are the names it will look for again."""
    import ctypes

    names: list[str] = []

    def note(info: list[bytes | None], size: int, data: None) -> int:
        name = info[1]  # The second word of `struct dl_phdr_info`.
        names.append(os.fsdecode(name or b""))
        return 0

    callback_type = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.CDLL(None).dl_iterate_phdr(callback_type(note), None)
    # The first is the interpreter itself, and the kernel's vDSO has no path.
    return [name for name in names[1:] if os.path.isabs(name)]


def _copy_executable(source: str, destination: str) -> None:
    import shutil

    os.makedirs(os.path.dirname(destination), exist_ok=True)
    shutil.copyfile(source, destination)
    os.chmod(destination, 0o755)


def _copy_loader(source: str, destination: str) -> None:
    """No option keeps glibc's loader from the image's list of libraries, which would run before our filter is on.

    So the copy looks for that list under a name of the same length, at which there can be no file.
    """
    _copy_executable(source, destination)
    with open(destination, "r+b") as file:
        program = file.read()
        file.seek(0)
        file.write(program.replace(b"/etc/ld.so.preload\0", b"/proc/self/nothing\0"))


def _compile_module(name: str, file: str, root: str) -> None:
    """Write only its bytecode below `root`, where its source would lie."""
    import py_compile

    stem = name.replace(".", "/")
    if file.endswith("/__init__.py"):
        stem += "/__init__"
    compiled = f"{root}/{stem}.pyc"
    py_compile.compile(file, compiled, dfile=f"{stem}.py", doraise=True)
    os.chmod(compiled, 0o644)


def _add_everything(target: str, standard_library: str, listing: str) -> dict[str, str]:
    """Copy the whole standard library and the listed files. Returns where each of those is, by its original."""
    import json
    import shutil

    own_library = os.path.dirname(os.path.realpath(json.__path__[0]))
    ignore = shutil.ignore_patterns(*_LEFT_OUT_OF_STANDARD_LIBRARY)
    shutil.copytree(own_library, standard_library, ignore=ignore, ignore_dangling_symlinks=True)
    with open(listing) as file:
        sources: dict[str, str] = json.load(file)
    copies = {}
    for name, source in sources.items():
        copy = f"{target}/{name}"
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        shutil.copyfile(source, copy)
        copies[os.path.realpath(source)] = copy
    # The originals are imported, since the copies may lie on a file system from which no library can be loaded.
    sys.path += sorted({source.removesuffix(name) for name, source in sources.items()})
    _compile_inside_modules(copies, standard_library, own_library)
    return copies


def _compile_inside_modules(copies: dict[str, str], standard_library: str, own_library: str) -> None:
    """The directory will be read-only, so what is not compiled now would be compiled at every start."""
    import py_compile

    for name in _INSIDE_MODULES.split():
        try:
            __import__(name)
        except ImportError:
            if name.startswith("sandbox"):  # The others are optional parts of a Python.
                raise
    for file in _loaded_modules().values():
        original = os.path.realpath(file)
        copy = copies.get(original) or original.replace(f"{own_library}/", f"{standard_library}/")
        if copy != original and copy.endswith(".py") and os.path.exists(copy):
            py_compile.compile(copy, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)


if __name__ == "__main__":
    _pack(*sys.argv[1:])
