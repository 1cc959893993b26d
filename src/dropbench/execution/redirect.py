"""Running a user's code so that what it saves lands in one folder, from which it can read that back."""

import builtins
import ctypes
import io
import os
import shutil
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

from dropbench.execution import overlay
from dropbench.execution.overlay import Overlay
from dropbench.execution.patches import Patches

Route = Callable[[Overlay, str], str]
READ, PREFIX, WRITE = Overlay.to_read, Overlay.to_read_prefix, Overlay.to_write
UPDATE, CREATE, FILL = Overlay.to_update, Overlay.to_create, Overlay.to_fill
BY_MODE = None  # the next argument is a mode, as for open()

# By module: a function, the position and the name of its path, and what it does there. Libraries that open files
# through Python need no entry.
PATHS: dict[str, list[tuple[str, int, str, Route | None]]] = {
    "os": [
        *((name, 0, "path", READ) for name in ("stat", "lstat", "access", "chdir", "readlink")),
        *((name, 0, "path", UPDATE) for name in ("chmod", "chown", "utime", "truncate", "setxattr")),
        *((name, 0, "path", READ) for name in ("listxattr", "getxattr")),
        ("mkdir", 0, "path", CREATE),
        ("symlink", 1, "dst", CREATE),
        ("link", 0, "src", UPDATE),
        ("link", 1, "dst", CREATE),
    ],
    "numpy": [("lib._datasource.DataSource.open", 1, "path", BY_MODE)],
    "sqlite3": [("connect", 0, "database", UPDATE)],
    "h5py": [("_hl.files.make_fid", 0, "name", BY_MODE)],
    "cv2": [("imwrite", 0, "filename", WRITE), ("imread", 0, "filename", READ)],
    "pyarrow.parquet": [("write_table", 1, "where", WRITE), ("read_table", 0, "source", READ)],
    "safetensors.torch": [("serialize_file", 1, "filename", WRITE), ("safe_open", 0, "filename", READ)],
    "safetensors.numpy": [("serialize_file", 1, "filename", WRITE), ("safe_open", 0, "filename", READ)],
    "torch": [
        ("serialization._open_zipfile_writer", 0, "name_or_buffer", WRITE),
        ("jit.RecursiveScriptModule.save", 1, "f", WRITE),
        ("jit.load", 0, "f", READ),
    ],
    "mxnet.base": [
        ("_LIB.MXNDArraySave", 0, "", WRITE),
        ("_LIB.MXNDArrayLoad", 0, "", READ),
        ("_LIB.MXSymbolSaveToFile", 1, "", WRITE),
        ("_LIB.MXSymbolCreateFromFile", 0, "", READ),
    ],
    "tensorflow.python.lib.io.file_io": [
        ("_pywrap_file_io.WritableFile", 0, "", BY_MODE),
        *((f"_pywrap_file_io.{name}", 0, "", READ) for name in ("BufferedInputStream", "FileExists", "IsDirectory")),
        *((f"_pywrap_file_io.{name}", 0, "", READ) for name in ("Stat", "GetChildren", "CopyFile")),
        *((f"_pywrap_file_io.{name}", 0, "", FILL) for name in ("CreateDir", "RecursivelyCreateDir")),
        *((f"_pywrap_file_io.{name}", 1, "", WRITE) for name in ("CopyFile", "RenameFile")),
        ("_pywrap_file_io.RenameFile", 0, "", UPDATE),
        ("_pywrap_file_io.GetMatchingFiles", 0, "", PREFIX),
    ],
    "tensorflow.python.checkpoint.checkpoint": [
        ("TrackableSaver.save", 1, "file_prefix", lambda files, prefix: _beside(files, prefix)),
        ("TrackableSaver.restore", 1, "save_path", PREFIX),
    ],
    "tensorflow.python.saved_model.save": [("save_and_return_nodes", 1, "export_dir", FILL)],
    "tensorflow.python.saved_model.load": [("load_partial", 0, "export_dir", PREFIX)],
    "tensorflow.python.ops.gen_summary_ops": [("create_summary_file_writer", 1, "logdir", FILL)],
}
REMOVERS = {
    "os": {"remove": Overlay.remove, "unlink": Overlay.remove, "rmdir": Overlay.remove_empty},
    "tensorflow.python.lib.io.file_io": dict.fromkeys(
        ("_pywrap_file_io.DeleteFile", "_pywrap_file_io.DeleteRecursively"), Overlay.remove
    ),
}


@contextmanager
def redirected(folder: str | Path, free: Sequence[str] = ()) -> Iterator[None]:
    """Within the block, every change to a file goes to `folder`, unless the file is under one of the `free` folders."""
    files = Overlay(str(folder), free)
    standard = [open, *(value for value in vars(os).values() if callable(value)), shutil.rmtree]
    with Patches() as patches:
        patches.at_end(files.lift)
        patches.set(sys, "dont_write_bytecode", True)
        patches.once_imported(PATHS, partial(_route_library, patches, files))
        patches.around(builtins, "open", partial(_routed, files, 0, "file", BY_MODE))
        patches.set(io, "open", builtins.open)
        patches.around(os, "open", partial(_open_descriptor, files))
        patches.around(os, "listdir", partial(_list_names, files))
        patches.around(os, "scandir", partial(_list_entries, files))
        patches.around(shutil, "rmtree", partial(_remove_tree, files))
        for name in ("rename", "replace"):
            patches.set(os, name, lambda src, dst, **_: files.move(os.fsdecode(src), os.fsdecode(dst)))
        _replace_aliases(patches, standard)
        yield


def _replace_aliases(patches: Patches, standard: list[Any]) -> None:
    """Modules such as tarfile keep `open` under a name of their own."""
    now = [open, *(value for value in vars(os).values() if callable(value)), shutil.rmtree]
    replaced = {id(old): new for old, new in zip(standard, now, strict=True) if old is not new}
    for module in list(sys.modules.values()):
        if type(module) is type(sys) and module is not overlay and module.__name__ not in sys.builtin_module_names:
            for name, value in list(vars(module).items()):
                if id(value) in replaced:
                    patches.set(module, name, replaced[id(value)])


def _route_library(patches: Patches, files: Overlay, module: str) -> None:
    wrappers = [(entry[0], partial(_routed, files, *entry[1:])) for entry in PATHS[module]]
    wrappers += [(function, partial(_remove, files, how)) for function, how in REMOVERS.get(module, {}).items()]
    for function, wrapper in wrappers:
        *owners, name = function.split(".")
        with suppress(AttributeError):  # another version of the library, or another system
            patches.around(reduce(getattr, owners, sys.modules[module]), name, wrapper)


def _beside(files: Overlay, prefix: str) -> str:
    return os.path.join(files.to_fill(os.path.dirname(prefix) or "."), os.path.basename(prefix))


def _route_for(mode: Any) -> Route:
    letters = set(str(mode))
    if "x" in letters:
        return CREATE
    if "w" in letters:
        return WRITE
    return UPDATE if letters & {"a", "+"} else READ


def _routed(
    files: Overlay, position: int, name: str, route: Route | None, original: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    given = list(args)
    if route is BY_MODE:
        route = _route_for(given[position + 1] if len(given) > position + 1 else kwargs.get("mode", "r"))
    if kwargs.get("dir_fd") is None and not kwargs.get("opener"):
        if position < len(given):
            given[position] = _converted(given[position], partial(route, files))
        elif name in kwargs:
            kwargs[name] = _converted(kwargs[name], partial(route, files))
    return original(*given, **kwargs)


def _converted(path: Any, route: Callable[[str], str]) -> Any:
    """A routed path of the type that came. Open files, descriptors and addresses pass unchanged."""
    if isinstance(path, ctypes.c_char_p):
        return ctypes.c_char_p(_converted(path.value, route))
    if type(path).__name__ == "EagerTensor":  # TensorFlow's summary writer takes its folder so
        path = path.numpy()
    if not isinstance(path, str | bytes | os.PathLike):
        return path
    text = os.fsdecode(path)
    if text in ("", ":memory:") or "://" in text or (routed := route(text)) == text:
        return path
    return os.fsencode(routed) if isinstance(path, bytes) else routed


def _open_descriptor(files: Overlay, original: Callable, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if flags & os.O_EXCL and flags & os.O_CREAT:
        route = CREATE
    else:
        route = UPDATE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else READ
    return _routed(files, 0, "path", route, original, path, flags, *args, **kwargs)


def _remove(files: Overlay, how: Callable, original: Callable, /, path: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is not None:
        raise PermissionError(f"{path} cannot be removed through a folder's descriptor while dropbench watches")
    how(files, os.fsdecode(path))


def _remove_tree(
    files: Overlay, original: Callable, /, path: Any, ignore_errors: bool = False, *_: Any, **__: Any
) -> None:
    if os.path.lexists(path) or not ignore_errors:
        files.remove(os.fsdecode(path))


def _list_names(files: Overlay, original: Callable, /, path: Any = ".") -> list:
    if isinstance(path, str | os.PathLike) and files.is_changed(os.fspath(path)):
        return files.names(os.fspath(path))
    return original(_converted(path, files.to_read))


def _list_entries(files: Overlay, original: Callable, /, path: Any = ".") -> Any:
    if isinstance(path, str | os.PathLike) and files.is_changed(os.fspath(path)):
        return _Entries([_Entry(os.fspath(path), name) for name in files.names(os.fspath(path))])
    return original(_converted(path, files.to_read))


class _Entry:
    """Stands in for os.DirEntry, which Python code cannot make."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class _Entries:
    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self.entries)

    def close(self, *_: object) -> None:
        self.entries = iter(())

    __enter__, __exit__ = __iter__, close


def forbid_other_writes(folders: Sequence[str]) -> None:
    """For the rest of this process and its children, have the kernel refuse any write that is not redirected.

    This is Linux's Landlock, and covers shell commands and unknown native libraries. Elsewhere it does nothing.
    """
    if sys.platform != "linux":
        return
    create_ruleset, add_rule, restrict_self, no_new_privileges = 444, 445, 446, 38
    libc = ctypes.CDLL(None)
    if (version := libc.syscall(create_ruleset, None, ctypes.c_size_t(0), 1)) < 2:  # 1 forbids moves between folders
        return
    reading = 0b1101  # to execute, to read a file and to list a folder
    changes = ((1 << (15 if version >= 3 else 14)) - 1) & ~reading
    ruleset = libc.syscall(create_ruleset, struct.pack("=Q", changes), ctypes.c_size_t(8), 0)
    for folder in (*folders, "/dev", "/proc"):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(add_rule, ruleset, 1, struct.pack("=Qi", changes, descriptor), 0)
        os.close(descriptor)
    libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(restrict_self, ruleset, 0)
    os.close(ruleset)
