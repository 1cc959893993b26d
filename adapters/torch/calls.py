"""A `forward` method can do anything, so it is run, and each call on its data is recorded as a layer."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dropbench.network import Activation, BatchNorm, Dense, Dropout, Layer
from dropbench.porting.portable import Chain, refuse, setting

ROWS = 3
QUERIES = (
    *("size", "dim", "shape", "ndim", "len", "numel"),
    *("dtype", "device", "is_cuda", "requires_grad", "is_floating_point"),
)
RESHAPES = ("flatten", "view", "reshape", "squeeze")
COPIES = ("contiguous", "clone", "float", "to", "cpu")
# The arguments that follow the data, with their defaults.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    "matmul": {"other": None},
    "mm": {"mat2": None},
    "add": {"other": None, "alpha": 1},
    "leaky_relu": {"negative_slope": 0.01},
    "gelu": {"approximate": "none"},
    "dropout": {"p": 0.5, "training": True, "train": True},
    "dropout1d": {"p": 0.5, "training": True},
    "batch_norm": {
        "running_mean": None,
        "running_var": None,
        "weight": None,
        "bias": None,
        "training": False,
        "momentum": 0.1,
        "eps": 1e-5,
    },
    "softmax": {"dim": None},
    "log_softmax": {"dim": None},
}


class Recorder(TorchFunctionMode):
    """Follows the data through one call of a model."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.chain, self.data, self.modules = Chain(), [x], [""]
        self.acting: list[bool] = []  # false for dropout that is off, and for batch norm on running statistics
        self.used: list[int] = []
        self.transposed = False

    def layers(self, kind: type, acting: bool) -> list[str]:
        """The names of such layers, but for dropout at rate 0."""
        recorded = zip(self.chain.names, self.chain.layers, self.acting, strict=True)
        fitting = ((name, layer) for name, layer, on in recorded if isinstance(layer, kind) and on == acting)
        return [name for name, layer in fitting if not isinstance(layer, Dropout) or layer.rate]

    def __torch_function__(self, function: Any, types: Any, arguments: tuple = (), keywords: dict | None = None) -> Any:
        keywords, given = keywords or {}, list[Any]()
        for value in (*arguments, *keywords.values()):
            given += value if isinstance(value, list | tuple) else [value]
        on_data = [each for each in given if any(each is seen for seen in self.data)]
        call = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__.strip("_")
        result = function(*arguments, **keywords)
        if on_data and call not in QUERIES:
            name = self.modules[-1] or call
            if len(on_data) > 1 or on_data[0] is not self.data[-1] or given[0] is not on_data[0]:
                refuse(name, f"{call} branches from the chain or joins two values")
            defaults = ARGUMENTS.get(call, {})
            self._record(name, call, defaults | dict(zip(defaults, arguments[1:], strict=False)) | keywords, result)
            self.data.append(result)
        return result

    def _record(self, name: str, call: Any, given: dict[str, Any], result: Any) -> None:
        chain, x = self.chain, self.data[-1]
        if call in ("T", "mT", "t"):
            self.transposed = not self.transposed
        elif call in ("dropout", "dropout1d"):
            shared: Any = None if call == "dropout" else "batch" if self.transposed else "features"
            layer = Dropout(rate=setting(given["p"]), shared_along=shared)
            self._add(name, layer, given["training"] and given.get("train", True))
        elif self.transposed:
            refuse(name, f"{call} on transposed data")
        elif call in COPIES and result.dtype == x.dtype:
            pass
        elif call in RESHAPES and result.shape == x.shape:
            chain.flatten |= call != "squeeze" and not chain.has_dense
        elif call in RESHAPES and (x.shape, result.shape) == ((ROWS, 1), (ROWS,)):
            chain.notes.append("its output has the shape (rows,), which a port gives as (rows, 1)")
        elif call in ("linear", "matmul", "mm"):
            weight = given["weight"].T if call == "linear" else given["other" if call == "matmul" else "mat2"]
            self._add_dense(name, weight, given.get("bias"))
        elif call == "add" and given["alpha"] == 1 and self._takes_as_bias(given["other"]):
            chain.layers[-1] = chain.layers[-1].replace(bias=True)
            chain.weights[f"{len(chain.layers) - 1}.bias"] = given["other"].numpy(force=True).copy()
        elif call in ("relu", "tanh", "sigmoid") or (call == "gelu" and given["approximate"] == "none"):
            self._add(name, Activation(kind=call))
        elif call == "leaky_relu" and given["negative_slope"] >= 0:
            self._add(name, Activation(kind="leaky_relu", slope=setting(given["negative_slope"])))
        elif call == "batch_norm" and given["running_mean"] is not None:
            self._add_batch_norm(name, given)
        elif call in ("softmax", "log_softmax") and given["dim"] in (None, 1, -1) and x.ndim == 2:
            chain.end_with(name, call)
        else:
            settings = (f"{key}={value}" for key, value in given.items() if isinstance(value, str | float | int))
            refuse(name, f"it calls {call}({', '.join(settings)})")

    def _takes_as_bias(self, other: Any) -> bool:
        last = self.chain.layers[-1] if self.chain.layers else None
        return isinstance(last, Dense) and not last.bias and np.shape(other) == (last.units,)

    def _add_dense(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        if weight.ndim != 2 or weight.data_ptr() in self.used:
            refuse(name, "its weights are shared with another layer, or are not a matrix")
        self.used.append(weight.data_ptr())
        self._add(name, Dense(units=weight.shape[1], bias=bias is not None), weight=weight, bias=bias)

    def _add_batch_norm(self, name: str, given: dict[str, Any]) -> None:
        scale, shift, mean, variance = (given[key] for key in ("weight", "bias", "running_mean", "running_var"))
        epsilon, momentum = setting(given["eps"]), setting(1 - given["momentum"])
        layer = BatchNorm(epsilon=epsilon, momentum=momentum, scale=scale is not None, shift=shift is not None)
        self._add(name, layer, given["training"], scale=scale, shift=shift, mean=mean, variance=variance)

    def _add(self, name: str, layer: Layer, acting: bool = True, **weights: Tensor | None) -> None:
        arrays = {role: each.numpy(force=True) for role, each in weights.items() if each is not None}
        self.chain.add(name, layer, **arrays)
        self.acting.append(bool(acting))
