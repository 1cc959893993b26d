"""A view of the file system in which every change goes to one folder, and the files that were there stay."""

import errno
import os
import stat
from collections.abc import Sequence
from os import listdir, lstat, mkdir, readlink, rename, rmdir, unlink  # the real ones, whatever is patched later
from os import stat as followed_stat
from shutil import copyfileobj

UP = "_up"  # stands for .. in the folder
SYSTEM = ("/dev", "/proc", "/sys")
_open = open


def _mode(path: str, follow: bool = False) -> int:
    try:
        return (followed_stat if follow else lstat)(path).st_mode
    except OSError:
        return 0


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode(path, follow=True))


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _copy_file(source: str, target: str) -> None:
    with _open(source, "rb") as old, _open(target, "wb") as new:
        copyfileobj(old, new)


class Overlay:
    """Each method takes a path as the program gave it. Those that return one give the path to use in its place."""

    def __init__(self, folder: str, free: Sequence[str] = ()) -> None:
        self.folder, self.root = os.path.realpath(folder), os.getcwd()
        self.free = [os.path.abspath(each) for each in free]
        self.removed: set[str] = set()
        self.is_lifted = False

    def lift(self) -> None:
        """A module that was imported meanwhile may still hold a redirected function."""
        self.is_lifted = True
        self.removed.clear()

    def to_read(self, path: str) -> str:
        real, copy = self._both(path)
        if self._hidden(real) or (_mode(copy) and not (_is_folder(copy) and _is_folder(real))):
            return copy
        return path if real == os.path.abspath(path) and not _within(os.getcwd(), self.folder) else real

    def to_read_prefix(self, path: str) -> str:
        """For a pattern, or a name that stands for several files as a TensorFlow checkpoint's does."""
        copy = self._both(path)[1]
        folder, start = os.path.split(copy.partition("*")[0])
        return copy if _is_folder(folder) and any(name.startswith(start) for name in listdir(folder)) else path

    def to_write(self, path: str) -> str:
        real, copy = self._both(path)
        if real == copy:
            return path
        if stat.S_ISLNK(_mode(copy)):
            return self.to_write(os.path.join(os.path.dirname(copy), readlink(copy)))
        if _is_folder(self.to_read(os.path.dirname(real))):
            self._make_folders(os.path.dirname(copy))
        return copy

    def to_update(self, path: str) -> str:
        """For a change that keeps what the file holds."""
        source, copy = self.to_read(path), self.to_write(path)
        if _is_folder(source):
            self._make_folders(copy)
        elif _mode(source) and not _mode(copy):
            _copy_file(source, copy)
        return copy

    def to_create(self, path: str) -> str:
        if _mode(self.to_read(path)):
            raise _error(errno.EEXIST, path)
        return self.to_write(path)

    def to_fill(self, path: str) -> str:
        """For a folder that a library makes, with its parents, and writes into."""
        self._make_folders(copy := self._both(path)[1])
        return copy

    def names(self, path: str) -> list[str]:
        real, copy = self._both(path)
        old = listdir(real) if _is_folder(real) else []
        old = [name for name in old if not self._hidden(os.path.join(real, name))]
        new = [name for name in listdir(copy) if name != UP] if _is_folder(copy) else []
        return list(dict.fromkeys(old + new))

    def is_changed(self, path: str) -> bool:
        """Whether a folder may list other names than it did."""
        real, copy = self._both(path)
        return real != copy and _is_folder(self.to_read(path)) and (_is_folder(copy) or bool(self.removed))

    def remove(self, path: str) -> None:
        """A file, or a folder with all that it holds."""
        real, copy = self._both(path)
        if not _mode(self.to_read(path)):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(_mode(copy)):
            for name in listdir(copy):
                self.remove(os.path.join(copy, name))
            rmdir(copy)
        elif _mode(copy):
            unlink(copy)
        if real != copy and _mode(real):
            self.removed.add(real)

    def remove_empty(self, path: str) -> None:
        if self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        self.remove(path)

    def move(self, source: str, target: str) -> None:
        real, copy = self._both(source)
        if real == self._both(target)[0]:
            return
        self._copy_up(source)
        try:
            rename(copy, self.to_write(target))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy_file(copy, self.to_write(target))  # out of a free folder on another disk
            unlink(copy)
        if real != copy and _mode(real):
            self.removed.add(real)

    def _copy_up(self, path: str) -> None:
        if _is_folder(self.to_update(path)):
            for name in self.names(path):
                self._copy_up(os.path.join(path, name))

    def _both(self, path: str) -> tuple[str, str]:
        """Where a file seems to be, and where a change to it goes."""
        real = os.path.abspath(path)
        if self.is_lifted:
            return real, real
        if _within(real, self.folder):
            parts = os.path.relpath(real, self.folder).split(os.sep)
            return os.path.normpath(os.path.join(self.root, *(".." if part == UP else part for part in parts))), real
        system = any(_within(real, each) for each in SYSTEM) and not _within(real, "/dev/shm")
        if system or any(_within(real, each) for each in self.free):
            return real, real
        parts = os.path.relpath(real, self.root).split(os.sep)
        return real, os.path.normpath(os.path.join(self.folder, *(UP if part == ".." else part for part in parts)))

    def _hidden(self, real: str) -> bool:
        return any(_within(real, each) for each in self.removed)

    def _make_folders(self, path: str) -> None:
        if not _is_folder(path):
            self._make_folders(os.path.dirname(path))
            mkdir(path)
