"""`watch`, and the main program of the process that runs a script."""

import faulthandler
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Any

from dropbench.adapters.compatibility import prepare_mxnet
from dropbench.errors import UsageError, as_reply
from dropbench.execution.frameworks import FRAMEWORK_OF_MODULE
from dropbench.execution.patches import Patches
from dropbench.execution.redirect import forbid_other_writes, redirected
from dropbench.messages import pack
from dropbench.scripts import places, program
from dropbench.scripts.conclusion import conclude
from dropbench.scripts.launch import Order, ScriptOptions
from dropbench.scripts.places import Place
from dropbench.scripts.recipe import Watched
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.watcher import Ended, Watcher

if TYPE_CHECKING:
    from dropbench.results.tables import Results

WATCHING = threading.Lock()


class Hung(BaseException):
    """The parent has lost patience."""


def _tap(watcher: Watcher, patches: Patches, seeds: Seeds, framework: str) -> None:
    if framework == "torch":
        from dropbench.adapters.torch.taps import Taps as TorchTaps

        TorchTaps(watcher, patches, seeds)
    elif framework == "mxnet":
        from dropbench.adapters.mxnet.taps import Taps as MXNetTaps

        MXNetTaps(watcher, patches, seeds)
    elif (keras := sys.modules["keras"]).backend.backend() == "tensorflow" and not keras.__version__.startswith("2"):
        from dropbench.adapters.keras.taps import Taps as KerasTaps

        KerasTaps(watcher, patches, seeds)


def _tapped(watcher: Watcher, patches: Patches) -> Seeds:
    """Each framework is tapped once the program has imported it, under the settings that it chose."""
    seeds = Seeds(watcher, patches)
    patches.once_imported(("torch", "keras", "mxnet"), partial(_tap, watcher, patches, seeds))
    patches.at_end(lambda: [action() for action in watcher.at_end])
    return seeds


@contextmanager
def watch(
    *, steps: int | None = None, monte_carlo: bool = False, out: str | Path | None = None, overwrite: bool = False
) -> Iterator["Results"]:
    """Check the training code in the block, as `verify` checks a script. The results are filled in when it ends."""
    from dropbench.scripts.commands import unfinished_results  # a script's process has no use for pandas

    options = ScriptOptions.parse({"steps": steps, "monte_carlo": monte_carlo, "out": out, "overwrite": overwrite})
    if not WATCHING.acquire(blocking=False):
        raise UsageError("this code is being watched already; one watch cannot stand inside another")
    with ExitStack() as stack:
        stack.callback(WATCHING.release)
        results, finish = stack.enter_context(unfinished_results(os.path.basename(places.here().file), options))
        watcher, is_whole, failure = Watcher(steps, monte_carlo), False, None
        patches = stack.enter_context(Patches())
        seeds = _tapped(watcher, patches)
        try:
            with patches:  # they are taken back before the conclusion
                yield results
            is_whole = True
        except Ended:
            pass
        except BaseException as error:
            failure = _failure(error)
            raise
        finally:
            finish(conclude(watcher, seeds, is_whole, failure))


def _failure(error: BaseException) -> tuple[str, Place]:
    """An error's message may quote the user's data, so it goes to the terminal alone."""
    frames = [Place(each.filename, each.lineno or 0) for each in traceback.extract_tb(error.__traceback__)]
    place = next((each for each in reversed(frames) if places.is_users(each.file)), Place())
    if isinstance(error, SyntaxError):
        place = Place(error.filename or "", error.lineno or 0)
    if isinstance(error, Hung):
        return "the script hung: it went too long without calling a model (see --timeout)", place
    if isinstance(error, SystemExit):
        return f"the script exited with status {error.code if isinstance(error.code, int) else 1}", place
    return f"the script crashed with {type(error).__name__}; its traceback is in the terminal", place


def run_watched(order: Order, watcher: Watcher) -> Watched:
    watcher.known.from_the_start, is_whole, failure = True, False, None
    loops = program.Loops() if order.steps else None
    if loops:
        watcher.end_loops = loops.end_training_of
    with redirected(order.saved, [order.scratch]), Patches() as patches:
        patches.set(tempfile, "tempdir", order.scratch)
        seeds = _tapped(watcher, patches)
        try:
            program.run(order.script, order.arguments, patches, loops)
            is_whole = True
        except Ended:
            pass
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and (extra := FRAMEWORK_OF_MODULE.get(error.name or "")):
                raise UsageError(
                    f"the script needs {error.name}, which is not installed; install dropbench with the extra "
                    f"[{extra}], or name the script's own interpreter with --frameworks {extra}@PYTHON"
                ) from None
            is_whole = isinstance(error, SystemExit) and not error.code
            if not is_whole:
                _print_traceback(error)
                failure = _failure(error)
    if failure and watcher.cut:
        watcher.findings.note(f"{failure[1]}: {failure[0]}. That may come from ending the training early.")
        failure = None
    return conclude(watcher, seeds, is_whole, failure)


def _print_traceback(error: BaseException) -> None:
    """As Python would print it, without our own frames."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.__stderr__)
        return
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(places.OURS)]
    print("".join(shown.format()), end="", file=sys.__stderr__)


def _beat(order: Order, watcher: Watcher, pulse: int) -> None:
    seen = watcher.activity
    while os.getppid() == order.parent:
        if seen != (seen := watcher.activity):
            os.pwrite(pulse, b".", 0)
        sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # the parent is gone; this process leads a group of its own


def _hang(*_: Any) -> None:
    raise Hung


def main() -> None:
    order = Order.model_validate_json(sys.argv[1])
    watcher, process = Watcher(order.steps, order.monte_carlo, order.keep_rows), os.getpid()
    pulse = os.open(order.pulse, os.O_CREAT | os.O_WRONLY)
    threading.Thread(target=_beat, args=(order, watcher, pulse), daemon=True).start()
    signal.signal(signal.SIGUSR2, _hang)
    faulthandler.enable()
    with suppress(UsageError):  # only a script that imports MXNet needs it to run
        prepare_mxnet()
    forbid_other_writes([order.saved, order.scratch])
    try:
        outcome = run_watched(order, watcher).model_dump()
    except UsageError as error:
        outcome = as_reply(error)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if os.getpid() == process:  # and not a fork that the script made
        order.outcome.write_bytes(pack(outcome))
