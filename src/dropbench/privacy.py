"""What users pass on holds no absolute path and no host's name."""

import hashlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import BaseModel

from dropbench.errors import UsageError

# A path from another machine is known by its first folder or its file. ONNX's /conv1/Conv has neither.
USUAL_ROOTS = {"home", "Users", "Volumes", "content", "data", "mnt", "opt", "private", "scratch", "tmp", "usr", "var"}
PATH_START = re.compile(r"(?:file://|(?<![\w/.~)\]<-])(?:\.\./)*(?:\.\.)?)(?P<path>/(?P<root>[^\s/'\"]+)/)")
FOLDERS = re.compile(r"(?:[^\s/'\",]*/)*")
WINDOWS_FOLDERS = re.compile(r"\b[A-Za-z]:\\+(?:[^\\\n'\":]+\\+)*")
ADDRESS = re.compile(r"\b(tcp|tls|ucx|wss?)://[\w.:\[\]-]*\w")
FILE = re.compile(r"[^\s'\",]*\.[a-z][a-z0-9]{0,10}(?![\w/])")
EXACT = ("classes", "layers", "parts", "inputs", "outputs")  # labels and a network's names must stay apart
LONGEST_PATH = 1024
PSEUDONYM = re.compile(r"machine-[0-9a-f]{6}")
ELSEWHERE = re.compile(r"elsewhere-[0-9a-f]{12}")


def scrubbed(value: Any, key: str = "") -> Any:
    """JSON-like data, with each absolute path cut to its last part, and a pseudonym for each host."""
    if key in EXACT and not isinstance(value, str):
        return value
    if isinstance(value, BaseModel):
        return scrubbed(value.model_dump())
    if isinstance(value, dict):
        return {scrubbed(name): scrubbed(each, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(each, key) for each in value]
    if not isinstance(value, str):
        return value
    return pseudonym(value) if key == "host" else _without_hosts(_without_paths(value))


def pseudonym(host: str) -> str:
    """The same for one host in every folder, so that times from two machines are never taken for one's."""
    return host if PSEUDONYM.fullmatch(host) else f"machine-{_digest(host)[:6]}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _without_hosts(text: str) -> str:
    text = ADDRESS.sub(r"\1://…", text)
    host = platform.node()
    if " " not in text or not host or host not in text:  # a single word is a name of ours, whatever the host is called
        return text
    return re.sub(rf"(?<![\w.-]){re.escape(host)}(?![\w-])", pseudonym(host), text)


def _without_paths(text: str) -> str:
    text = WINDOWS_FOLDERS.sub("", text)
    home = os.path.expanduser("~")
    if home != "/":
        text = re.sub(rf"(?<![\w/.]){re.escape(home)}/?(?![\w/.-])(?! \S*/)", "~", text)
    kept, at = [], 0
    while found := PATH_START.search(text, at):
        if found["root"] in USUAL_ROOTS or os.path.isdir(found["path"]) or FILE.match(text, found.end()):
            kept.append(text[at : found.start()])
            at = _last_part(text, found.start("path"))
        else:
            kept.append(text[at : found.end()])
            at = found.end()
    return "".join([*kept, text[at:]])


def _last_part(text: str, start: int) -> int:
    """Where the last part of the path at `start` begins. Only the disk can tell whether a space ends a path."""
    end = start
    while (slash := text.find("/", end + 1, start + LONGEST_PATH)) > 0 and os.path.isdir(text[start:slash]):
        end = slash
    folders = FOLDERS.match(text, end)
    end = folders.end() if folders else end
    if not text[end : end + 1].strip():  # a folder, written with a slash after it
        return text.rfind("/", start, end - 1) + 1
    return end


def path_from(folder: Path, path: Path) -> str:
    """How a file in `folder` names `path`. Where even a relative path would give all of it away, this user's own
    state folder keeps the place."""
    folder, path = folder.resolve(), path.resolve()
    shared = Path(os.path.commonpath([folder, path])) if folder.anchor == path.anchor else Path(path.anchor)
    if shared != Path(path.anchor) and shared not in Path.home().parents:
        return Path(os.path.relpath(path, folder)).as_posix()
    note = _places() / f"elsewhere-{_digest(str(path.parent))[:12]}"
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(path.parent))
    except OSError:
        return path.name
    return f"{note.name}/{path.name}"


def located(folder: Path, path: str) -> Path:
    """The file that a file in `folder` means by `path`."""
    if "\0" in path:
        raise UsageError(f"the path {path!r} holds a NUL character; remove it")
    place, _, name = path.partition("/")
    if not ELSEWHERE.fullmatch(place):
        return (folder / path).resolve()
    try:
        return Path(os.fsdecode((_places() / place).read_bytes()), name)
    except OSError:
        raise UsageError(f"only the user who ran it knows where {name} is; put its path in place of {path}") from None


def _places() -> Path:
    return platformdirs.user_state_path("dropbench") / "places"
