"""Where results go, and how a file gets there whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from dropbench.errors import UsageError
from dropbench.paths import as_path

_parent: ContextVar[Path | None] = ContextVar("parent", default=None)


@contextmanager
def new_folders_in(parent: Path) -> Iterator[None]:
    """Without this, results that have no `out` go to the system's temporary folder."""
    token = _parent.set(parent)
    try:
        yield
    finally:
        _parent.reset(token)


def _new_folder(kind: str) -> Path:
    if (parent := _parent.get()) is None:
        return Path(tempfile.mkdtemp(prefix=f"dropbench-{kind}-"))
    stem = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    parent.mkdir(exist_ok=True)
    for number in count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def claimed(out: str | Path | None, kind: str) -> Iterator[Path]:
    """A folder that no other run writes to meanwhile: `out`, or a new one."""
    if "\0" in str(out):
        raise UsageError("--out: a path cannot hold a NUL character")
    try:
        folder = _new_folder(kind) if out is None else as_path(out, "a folder for the results")
        if folder.is_file():
            raise UsageError(f"--out: {folder} is a file; name a folder for the results")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock = FileLock(folder / ".dropbench.lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    except OSError as error:
        place = out or _parent.get() or tempfile.gettempdir()
        raise UsageError(f"cannot write to {place}: {error.strerror}; choose another --out") from None
    with lock:
        yield folder


def write_whole(path: Path, content: str | bytes) -> None:
    """After a crash or on a full disk, the file is either whole or as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
