"""A worker's main program: load one adapter, then run jobs until the parent goes away."""

import gc
import hashlib
import os
import platform
import queue
import sys
import threading
import traceback
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from time import monotonic, process_time
from typing import IO, Any

import numpy as np

from dropbench.adapter import Adapter
from dropbench.errors import JobError, UsageError, as_reply
from dropbench.execution.job import Description, Host, Job, run_file
from dropbench.messages import receive, send, unpack
from dropbench.study.data import Dataset
from dropbench.version import VERSION, own_folders

TICK_SECONDS = 0.25


def load_adapter(target: str, source: str | None) -> type[Adapter]:
    """An installed adapter by name, or a user's from `file.py[:Class]` and that file's text."""
    if source is None:
        return entry_points(group="dropbench.adapters")[target].load()
    file, _, name = target.rpartition(":")
    module = run_file("user_adapter", file, source)
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Adapter) and value.__module__ == module.__name__
    }
    if name in found or (not name and len(found) == 1):
        return found[name] if name else next(iter(found.values()))
    if not found:
        raise UsageError(f"{file} defines no subclass of dropbench.Adapter")
    example = f"{Path(file).name}:{next(iter(found))}"
    raise UsageError(f"name one of its adapters, as in {example}; it has {', '.join(found)}")


def code_digest(folders: list[Path], source: str | None) -> str:
    """Identifies the code that trains: this package, a user's adapter and what that imports from beside it."""
    files = {file for folder in folders for file in folder.rglob("*.py")}
    if source is not None:
        beside = Path(str(sys.modules["user_adapter"].__file__)).parent
        loaded = (Path(file) for module in list(sys.modules.values()) if (file := vars(module).get("__file__")))
        files |= {file for file in loaded if file.is_relative_to(beside) and "site-packages" not in file.parts}
    texts = sorted(file.read_bytes() for file in files if file.is_file())
    return hashlib.sha256(b"".join([*texts, (source or "").encode()])).hexdigest()[:12]


def start(target: str, source: str | None, device: str) -> tuple[type[Adapter], Description]:
    started = process_time()  # of the processor, as frameworks import side by side
    gc.disable()  # a framework's import makes so many lasting objects that collections would take seconds
    try:
        adapter = load_adapter(target, source)
    except ModuleNotFoundError as error:
        extra = f"; install dropbench with the extra [{target}]" if source is None else ""
        raise UsageError(f"{error.name} is not installed{extra}") from None
    adapter.use_device(device)
    seconds = process_time() - started
    versions = {name: str(import_module(name).__version__) for name in adapter.packages}
    versions |= {"numpy": np.__version__, "python": platform.python_version(), "dropbench": VERSION}
    versions["code"] = code_digest(own_folders(), source)
    gc.freeze()
    gc.enable()
    has_defaults = source is None and hasattr(Host(adapter).framework, "defaults")
    return adapter, Description(
        versions=versions, stacks=adapter.stacks, import_seconds=seconds, has_defaults=has_defaults
    )


def describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, UsageError | JobError):
        return as_reply(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "site-packages" not in frame.filename), frames[-1])
    text = lines[-1] if len(lines) > 3 and lines[0].startswith("Traceback") else " ".join(lines)
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return as_reply(JobError(f"{type(error).__name__}: {text[:400]} ({place})"))


def listen(pipe: IO[bytes], inbox: queue.Queue) -> None:
    while packed := receive(pipe):
        inbox.put(packed)
    os._exit(0)  # the parent is gone, even if by kill -9; a job may be under way


def main() -> None:
    # Whatever frameworks and users' code print goes to the log, and never into the pipe.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=listen, args=(incoming, inbox), daemon=True).start()
    last_tick = monotonic()

    def tick(done: float | None) -> None:
        nonlocal last_tick
        if monotonic() - last_tick > TICK_SECONDS:
            last_tick = monotonic()
            send(outgoing, {"done": done})

    try:
        adapter, description = start(**unpack(inbox.get()))
    except Exception as error:
        send(outgoing, describe(error))
        return
    send(outgoing, {"result": description})
    host, datasets = Host(adapter, tick), {}
    while True:
        message = unpack(inbox.get())
        try:
            if "dataset" in message:
                datasets[message["fingerprint"]] = Dataset.model_validate(message.pop("dataset"))
            host.given_data = datasets.get(message.get("fingerprint"))
            send(outgoing, {"result": Job.from_message(message["job"]).run(host)})
        except Exception as error:
            send(outgoing, describe(error))


if __name__ == "__main__":
    main()
