"""The command line. It imports nothing heavy until the arguments are parsed."""

import argparse
import gc
import re
import signal
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import dropbench
from dropbench.errors import JobError, UsageError
from dropbench.scripts.naming import is_python_file

STUDIES = ("run", "verify", "sweep", "time")


def _add_output(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", metavar="DIR", help="the result folder (default: a new one under reports/)")
    command.add_argument("--overwrite", action="store_true", help="replace the results that DIR holds")


def _add_frameworks(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--frameworks", metavar="A,B", help="of torch, keras, mxnet, jax, numpy, numpy32, as [LABEL=]NAME[@PYTHON]"
    )


def _add_study(command: argparse.ArgumentParser, trains: bool = True) -> None:
    _add_frameworks(command)
    _add_output(command)
    add = command.add_argument
    add("--adapter", metavar="FILE.py", action="append", help="your own; it runs alone unless --frameworks is given")
    add("--repeats", metavar="N", type=int, help="repeats of each variant" if trains else argparse.SUPPRESS)
    add("--seed", metavar="N", type=int, help="fixes splits, weights, batches and masks (default: 0)")
    add("--jobs", metavar="N", type=int, help="workers at a time (default: one for each core); never changes a number")
    add("--quick", action="store_true", help="one repeat of a twentieth of the epochs")
    add("--device", choices=("cpu", "cuda"), help="default: cpu")
    add("--scheduler", metavar="ADDRESS", help="send the jobs to this Dask cluster")
    add("--timeout", metavar="SECONDS", type=float, help="silence after which a worker counts as hung (default: 120)")
    add("--junit", metavar="FILE", help="copy the checks' JUnit XML here")
    if trains:
        add("--no-timing", dest="timing", action="store_false", help="skip the timed rounds that rank the frameworks")


def _add_script(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("for training scripts", "What follows -- goes to the script.").add_argument
    add("--steps", metavar="N", type=int, help="end its training loops after this many updates")
    add("--monte-carlo", action="store_true", help="dropout at inference is intended")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="dropbench",
        description=dropbench.__doc__,
        epilog="Exit status: 0 proven; 1 failed or not proven; 2 the call or its input is wrong.",
    )
    top.add_argument("--version", action="version", version=f"dropbench {dropbench.__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        made.set_defaults(parser=made)
        return made

    run = command("run", "train experiments in each framework, prove parity and write a report")
    verify = command("verify", "run the checks alone")
    for each in (run, verify):
        what = "a TOML file, or see `dropbench list`" + ("; or your own train.py" if each is verify else "")
        each.add_argument("positional", metavar="EXPERIMENT", nargs="*", help=what)
        _add_study(each, trains=each is run)
    verify.add_argument("--full", action="store_true", help="shadow every step of the whole training")
    _add_script(verify)

    sweep = command("sweep", "find out whether dropout helps on your data, and at what rate")
    add = sweep.add_argument
    add("positional", metavar="DATA", nargs=1, help="a table, or a folder with a folder of images for each class")
    add("--target", metavar="COLUMN", action="append", help="what to predict (default: the last column)")
    add("--rates", metavar="R,R", help="default: 0,0.2,0.5,0.8")
    add("--placement", metavar="P,P", help="of hidden, input and both (default: hidden)")
    add("--width", metavar="N,N", help="units in each hidden layer")
    add("--vary", metavar="FIELD=A,B", action="append", help="any field of the spec, such as optimizer.l2=0,0.01")
    add("--task", choices=("classification", "regression"), help="default: told from the target")
    metrics = ("accuracy", "balanced_accuracy", "roc_auc", "log_loss", "r2")
    add("--metric", choices=metrics, help="default: accuracy, roc_auc for uneven classes, r2 for a regression")
    add("--test", metavar="FILE", help="a separate test table, in place of folds")
    add("--group", metavar="COLUMN", help="keep rows with the same value in one fold")
    add("--time", metavar="COLUMN", help="test on later rows than are trained on (default: a column of dates)")
    add("--categorical", metavar="COLUMN", action="append", help="this column's numbers are codes, not quantities")
    add("--ignore", metavar="COLUMN", action="append", help="leave this column out")
    add("--keep", metavar="COLUMN", action="append", help="use this column, though it looks like an identifier")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma (default: told from the table)")
    add("--sheet", metavar="NAME", help="of a workbook with several")
    add("--folds", metavar="N", type=int, help="default: 5")
    add("--epochs", metavar="N", type=int, help="default: by the size of the data")
    add("--backbone", metavar="NAME", help="for images: a Hugging Face name or a local folder")
    _add_study(sweep)

    time = command("time", "find out which framework is fastest for your network, and how to write its loop")
    add = time.add_argument
    add("positional", metavar="EXPERIMENT", nargs="*", help="a TOML file, or see `dropbench list` (default: mnist)")
    add("--variant", metavar="NAME", help="default: the last one with dropout")
    add("--width", metavar="N,N", help="units in each hidden layer (default: 32,128,512)")
    add("--batch", metavar="N,N", help="rows in a batch (default: 16,256)")
    add("--loops", metavar="L,L", help="of plain, compiled and tuned (default: all)")
    _add_study(time, trains=False)

    predict = command("predict", "predict new rows with the model that a sweep kept")
    add = predict.add_argument
    add("positional", metavar="DIR", action="append", help="the sweep's folder")
    add("positional", metavar="DATA", action="append", help="a table, or a folder of images")
    add("--out", metavar="FILE.csv", help="default: print the table")
    add("--samples", metavar="N", type=int, help="add the uncertainty from N passes with dropout on")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma (default: told from the table)")
    add("--sheet", metavar="NAME", help="of a workbook with several")

    port = command("port", "move a trained model to another framework, and prove the move")
    port.add_argument(
        "positional",
        metavar="MODEL",
        nargs=1,
        help="*-symbol.json, .keras, .h5, .onnx, file.py:name or a sweep's folder",
    )
    port.add_argument("--to", required=True, choices=("torch", "keras", "mxnet"))
    port.add_argument("--weights", metavar="FILE", help="a .params file, a state dict or safetensors")
    compare = command("compare", "say whether two models or two training scripts are the same, and if not, why")
    compare.add_argument("positional", metavar="A", action="append", help="a model as for port, or train.py")
    compare.add_argument("positional", metavar="B", action="append", help="another, or a folder that port wrote")
    compare.add_argument("--timeout", metavar="SECONDS", type=float, help="after which an idle script counts as hung")
    _add_script(compare)
    compare.add_argument("--weights", metavar="FILE", action="append", help="for each model that needs it, in order")
    for each in (port, compare):
        each.add_argument("--data", metavar="FILE", help="your own inputs to prove it on: a table, .npy or .npz")
        shape = "of one row, as in 3,224,224; once for each input"
        each.add_argument("--input-shape", metavar="SIZES", action="append", help=shape)
        each.add_argument("--frameworks", metavar="NAME@PYTHON", help="those that have an interpreter of their own")
        _add_output(each)

    report = command("report", "redraw a result folder's report, without training")
    report.add_argument("positional", metavar="DIR", nargs=1, help="a result folder")
    report.add_argument("--history", metavar="DIR", help="asv's results, to draw too (default: .asv/results)")
    diff = command("diff", "compare two result folders")
    diff.add_argument("positional", metavar="OLD", action="append", help="a result folder")
    diff.add_argument("positional", metavar="NEW", action="append", help="that of a later run of the same command")
    defaults = command("defaults", "measure what each framework does when left alone")
    _add_frameworks(defaults)
    _add_output(defaults)
    _add_frameworks(command("list", "show the experiments, and the frameworks with their versions"))
    return top


def _list(frameworks: str = "") -> None:
    from dropbench.reporting.terminal import print_table
    from dropbench.study.experiment import builtin_experiments

    found = dropbench.frameworks(frameworks)
    experiments = map(dropbench.load_experiment, builtin_experiments())
    print_table([["experiment", "about"], *([each.name, each.description] for each in experiments)])
    rows = ([name, text if runs else f"cannot run: {text}"] for name, runs, text in found.to_numpy())
    print_table([["framework", "versions"], *rows])


def _make_room(junit: Path) -> None:
    """Also called before the work, so that a wrong path costs none, and no old verdict outlasts a run that stops."""
    from dropbench.execution.store import begins_as_ours

    if junit.is_dir():
        raise UsageError(f"--junit: {junit} is a folder; name a file")
    try:
        junit.parent.mkdir(parents=True, exist_ok=True)
        if junit.is_file() and junit.stat().st_size:
            if not begins_as_ours(junit) or not junit.read_bytes().startswith(b"<?xml"):
                raise UsageError(f"--junit: {junit} is not dropbench's JUnit file; move it away, or name another")
            junit.unlink()
    except OSError as error:
        raise UsageError(f"--junit: cannot write the file {junit}: {error.strerror}") from None


def _dispatch(command: str, positional: Any = (), junit: str | None = None, **options: Any) -> bool:
    """Whether all holds."""
    if command == "predict":
        from dropbench.sweeps.predicting import predict_for_terminal

        predict_for_terminal(*positional, **options)
        return True
    from dropbench.execution.folders import new_folders_in
    from dropbench.reporting.terminal import print_results, print_table

    if command == "list":
        _list(**options)
        return True
    if command in STUDIES:
        options["progress"] = True
    if junit:
        _make_room(Path(junit))
    with new_folders_in(Path("reports")):
        outcome = getattr(dropbench, command)(*positional, **options)
    if command == "diff":
        if len(outcome):
            print_table([list(outcome), *outcome.to_numpy().tolist()])
        else:
            print("Nothing changed beyond noise.")
        return not (outcome.verdict == "worse").any()
    print_results(outcome)
    if junit:
        content = (outcome.folder / "checks.xml").read_bytes()
        _make_room(Path(junit))
        Path(junit).write_bytes(content)
    return outcome.ok


def _parse(words: list[str]) -> dict[str, Any]:
    split = words.index("--") if "--" in words else 0
    if any(map(is_python_file, words[:split])):
        return _parse(words[:split]) | {"arguments": words[split + 1 :]}
    parsed, unknown = parser().parse_known_args(words)
    options = vars(parsed)
    command = options.pop("parser")
    if unknown:
        advice = _advice_on(unknown[0], command, _runs_scripts(options))
        command.exit(2, f"dropbench: unrecognized arguments: {' '.join(unknown)}; {advice}\n")
    return options


def _runs_scripts(options: dict[str, Any]) -> bool:
    return options["command"] in ("verify", "compare") and any(map(is_python_file, options.get("positional", ())))


def _advice_on(unknown: str, command: argparse.ArgumentParser, runs_scripts: bool) -> str:
    if runs_scripts:
        return f"the script's own go after --, and `{command.prog} --help` lists the others"
    if not unknown.startswith("-"):
        return f"join an option's values with commas, put options last, and see `{command.prog} --help`"
    flags = re.findall(r"--[\w-]+", command.format_usage())
    alike = get_close_matches(unknown.partition("=")[0], flags, n=1, cutoff=0.75)
    return f"did you mean {alike[0]}?" if alike else f"see `{command.prog} --help`"


def _how_to_go_on(options: dict[str, Any]) -> str:
    """Only a study keeps its jobs for the next run."""
    keeps_jobs = options["command"] in STUDIES and not _runs_scripts(options) and "adapter" not in options
    if not keeps_jobs:
        return ""
    how = "the same --out" if "out" in options else "their folder, under reports/, as --out"
    return f" Finished jobs are kept: to go on, run again with {how}."


def main(arguments: list[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    gc.set_threshold(50_000)  # at the usual 700, collections take a third of the time that imports do
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if _dispatch(**options) else 1
    except UsageError as error:
        status, message = 2, str(error)
    except JobError as error:
        status, message = 1, str(error)
    except OSError as error:
        status, message = 1, f"{error}.{_how_to_go_on(options)}"
    except KeyboardInterrupt:
        status, message = 130, f"stopped.{_how_to_go_on(options)}"
    print(f"dropbench: {message}", file=sys.stderr)
    return status
