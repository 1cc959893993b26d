"""MXNet's files: a symbol, and the arrays that were saved with it."""

import json
import re
from pathlib import Path

import mxnet as mx
from mxnet import nd, sym

from dropbench.errors import UsageError
from dropbench.porting.portable import check_size

CUSTOM = ("Custom", "_Native", "_NDArray")


def cause(error: Exception) -> str:
    """MXNet's errors begin with a stack trace, and name the place in its source."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    line = lines[-1] if lines[0].startswith("Traceback") else lines[0]
    return re.sub(r"MXNetError: |\[\d\d:\d\d:\d\d\] \S+ ", "", line)[:300]


def read_symbol(path: Path) -> sym.Symbol:
    try:
        nodes = json.loads(text := path.read_text(encoding="utf-8-sig"))["nodes"]
        operators = [node for node in nodes if node["op"] != "null"]
    except (ValueError, KeyError, TypeError):
        raise UsageError("it is truncated, or is not an MXNet symbol") from None
    check_size(layers=len(operators))
    if custom := [repr(node.get("name")) for node in operators if node["op"] in CUSTOM]:
        raise UsageError(f"it has custom operators, whose code is not in the file: {', '.join(custom)}")
    try:
        return sym.load_json(text)
    except mx.MXNetError as error:
        raise UsageError(f"MXNet {mx.__version__} cannot load it: {cause(error)}") from None


def read_arrays(path: Path) -> dict[str, nd.NDArray]:
    """By the variables' names."""
    check_size(weights=path.stat().st_size // 8)  # at least as many, before the file is loaded
    try:
        # From a buffer, as MXNet takes some paths for addresses. What was saved on a GPU comes to the CPU.
        arrays = nd.load_frombuffer(path.read_bytes())
    except mx.MXNetError:
        arrays = None
    if not isinstance(arrays, dict):
        raise UsageError(f"{path.name} is truncated, or is not an MXNet .params file")
    return {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}


def weights_beside(path: Path) -> Path:
    stem = path.name.removesuffix(".json").removesuffix("symbol").removesuffix("-")
    # In `net10.params` the digits are an epoch of `net`, but not of `net1`.
    own = re.compile(re.escape(stem) + (r"(-\d*)?" if stem[-1:].isdigit() else r"-?\d*"))
    beside = sorted(each for each in path.parent.glob("*.params") if own.fullmatch(each.stem))
    if len(beside) == 1:
        return beside[0]
    choices = ", ".join(each.name for each in beside[-8:])
    found = f"choose from {choices}" if beside else f"there is no {stem}-NNNN.params beside it"
    raise UsageError(f"give its weights with --weights; {found}")
