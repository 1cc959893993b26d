"""PyTorch models. A `forward` method can do anything, so it is run, and each call on its data is recorded."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dropbench.errors import UsageError
from dropbench.porting.portable import Chain, Original, Portable, refuse, setting
from dropbench.spec import Activation, Array, BatchNorm, Dense, Dropout, Layer, of_layer

MODELS = (nn.Module,)
ROWS = 3
QUERIES = (
    "size",
    "dim",
    "shape",
    "ndim",
    "dtype",
    "device",
    "len",
    "numel",
    "is_cuda",
    "requires_grad",
    "is_floating_point",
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
        self.acting: list[
            bool
        ] = []  # for each layer: false for dropout that is off, and batch norm on running statistics
        self.used: list[int] = []
        self.transposed = False

    def __torch_function__(
        self, function: Callable, types: Any, arguments: tuple = (), keywords: dict | None = None
    ) -> Any:
        keywords = keywords or {}
        given = [
            each
            for value in (*arguments, *keywords.values())
            for each in (value if isinstance(value, list | tuple) else [value])
        ]
        on_data = [each for each in given if any(each is seen for seen in self.data)]
        call = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__.strip("_")  # type: ignore[attr-defined]
        result = function(*arguments, **keywords)
        if on_data and call not in QUERIES:
            name = self.modules[-1] or call
            if len(on_data) > 1 or on_data[0] is not self.data[-1] or given[0] is not on_data[0]:
                refuse(name, f"{call} branches from the chain or joins two values")
            defaults = ARGUMENTS.get(call, {})
            self._record(name, call, defaults | dict(zip(defaults, arguments[1:], strict=False)) | keywords, result)
            self.data.append(result)
        return result

    def _record(self, name: str, call: str, given: dict[str, Any], result: Any) -> None:
        chain, x = self.chain, self.data[-1]
        last = chain.layers[-1] if chain.layers else None
        if call in ("T", "mT", "t"):
            self.transposed = not self.transposed
        elif call in ("dropout", "dropout1d"):
            shared: Any = None if call == "dropout" else "batch" if self.transposed else "features"
            self._add(
                name,
                Dropout(rate=setting(given["p"]), shared_along=shared),
                given["training"] and given.get("train", True),
            )
        elif self.transposed:
            refuse(name, f"{call} on transposed data")
        elif call in COPIES and result.dtype == x.dtype:
            pass
        elif call in RESHAPES and result.shape == x.shape:
            chain.flatten |= call != "squeeze" and not any(isinstance(layer, Dense) for layer in chain.layers)
        elif call in RESHAPES and (x.shape, result.shape) == ((ROWS, 1), (ROWS,)):
            chain.notes.append("its output has the shape (rows,), which a port gives as (rows, 1)")
        elif call in ("linear", "matmul", "mm"):
            weight: Any = given["weight"].T if call == "linear" else given.get("other", given.get("mat2"))
            if weight.ndim != 2 or weight.data_ptr() in self.used:
                refuse(name, "its weights are shared with another layer, or are not a matrix")
            self.used.append(weight.data_ptr())
            bias = given.get("bias")
            self._add(name, Dense(units=weight.shape[1], bias=bias is not None), weight=weight, bias=bias)
        elif (
            call == "add"
            and isinstance(last, Dense)
            and not last.bias
            and given["alpha"] == 1
            and np.shape(given["other"]) == (last.units,)
        ):
            chain.layers[-1] = last.replace(bias=True)
            chain.weights[f"{len(chain.layers) - 1}.bias"] = given["other"].numpy(force=True).copy()
        elif call in ("relu", "tanh", "sigmoid") or (call == "gelu" and given["approximate"] == "none"):
            self._add(name, Activation(kind=call))  # type: ignore[arg-type]
        elif call == "leaky_relu" and given["negative_slope"] >= 0:
            self._add(name, Activation(kind="leaky_relu", slope=setting(given["negative_slope"])))
        elif call == "batch_norm" and given["running_mean"] is not None:
            parts: dict = {"scale": given["weight"], "shift": given["bias"]}
            layer = BatchNorm(
                epsilon=setting(given["eps"]),
                momentum=setting(1 - given["momentum"]),
                scale=parts["scale"] is not None,
                shift=parts["shift"] is not None,
            )
            self._add(
                name, layer, given["training"], mean=given["running_mean"], variance=given["running_var"], **parts
            )
        elif call in ("softmax", "log_softmax") and given["dim"] in (None, 1, -1) and x.ndim == 2:
            chain.end_with(name, call)  # type: ignore[arg-type]
        else:
            settings = ", ".join(
                f"{key}={value}" for key, value in given.items() if isinstance(value, str | float | int)
            )
            refuse(name, f"it calls {call}({settings})")

    def _add(self, name: str, layer: Layer, acting: bool = True, **weights: Tensor | None) -> None:
        self.chain.add(
            name, layer, **{role: each.numpy(force=True) for role, each in weights.items() if each is not None}
        )
        self.acting.append(acting)


class TorchModel(Original):
    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def describe(self) -> Portable:
        for name, module in self.model.named_modules():
            if isinstance(module, nn.BatchNorm1d) and module.momentum is None:
                refuse(name, "its running statistics are a cumulative average")
            own = list(module.parameters(recurse=False))
            if (
                own
                and type(module).__module__.startswith("torch.nn.")
                and not isinstance(module, nn.Linear | nn.BatchNorm1d | nn.ParameterList)
            ):
                refuse(name, f"it is a {type(module).__name__}")
            if any(each.dtype != torch.float32 for each in own):
                refuse(name, "its weights are not float32")
        inference, training = self._record(training=False), self._record(training=True)
        chain = training.chain
        at_inference = list(zip(inference.chain.names, inference.chain.layers, inference.acting, strict=True))
        acting = [
            [layer for layer in each.chain.layers if not isinstance(layer, Dropout)] for each in (inference, training)
        ]
        if acting[0] != acting[1]:
            raise UsageError("the model has other layers in training than at inference, which is not supported")
        if frozen := [name for name, layer, on in at_inference if isinstance(layer, BatchNorm) and on]:
            refuse(frozen[0], "it uses the batch's statistics at inference")
        if chain.final != inference.chain.final:
            chain.notes.append("its softmax depends on the mode; the layers are taken as they are at inference")
        chain.final, chain.weights = inference.chain.final, self._stored_weights(inference.chain, chain)
        chain.stuck_on = [name for name, layer, on in at_inference if isinstance(layer, Dropout) and layer.rate and on]
        in_training = zip(chain.names, chain.layers, training.acting, strict=True)
        chain.stuck_off = [
            name for name, layer, on in in_training if isinstance(layer, Dropout) and layer.rate and not on
        ]
        called = set(chain.names)
        chain.stuck_off += [
            name
            for name, each in self.model.named_modules(remove_duplicate=True)
            if isinstance(each, nn.Dropout) and each.p and name not in called
        ]
        return chain.portable()

    def outputs(self, x: Array, training: bool = False) -> Array:
        with torch.no_grad():
            return self._copy(training)(torch.from_numpy(x)).numpy()

    def input_gradient(self, x: Array, weights: Array) -> Array:
        given = torch.from_numpy(x).requires_grad_()
        outputs = self._copy(training=False)(given.clone())
        return torch.autograd.grad(outputs, given, torch.from_numpy(weights).reshape(outputs.shape))[0].numpy()

    def _copy(self, training: bool) -> nn.Module:
        return copy.deepcopy(self.model).cpu().train(training)

    def _stored_weights(self, inference: Chain, training: Chain) -> dict[str, Array]:
        """The weights as inference saw them, at the places that their layers have in training."""
        places = (
            [i for i, layer in enumerate(chain.layers) if not isinstance(layer, Dropout)]
            for chain in (inference, training)
        )
        return {
            f"{new}.{role}": array
            for old, new in zip(*places, strict=True)
            for role, array in of_layer(inference.weights, old).items()
        }

    def _record(self, training: bool) -> Recorder:
        """The input's width is not declared anywhere, so each width that the weights suggest is tried."""
        errors = []
        for width in dict.fromkeys(
            size for each in self.model.parameters() if each.ndim == 2 for size in each.shape[::-1]
        ):
            model, x = self._copy(training), torch.randn(ROWS, width, generator=torch.Generator().manual_seed(0))
            recorder = Recorder(x)
            for name, module in model.named_modules():
                module.register_forward_pre_hook(lambda *_, name=name, stack=recorder.modules: stack.append(name))
                module.register_forward_hook(lambda *_, stack=recorder.modules: stack.__delitem__(-1))
            try:
                with torch.no_grad(), recorder:
                    output = model(x)
            except UsageError:
                raise
            except Exception as error:
                errors.append(repr(error))
            else:
                if output is not recorder.data[-1] or recorder.transposed:
                    raise UsageError("the model must return its last layer's output, and nothing else")
                return recorder
        raise UsageError(
            f"the model does not run on a batch of flat rows: {errors[0][:300]}"
            if errors
            else "the model has no dense layer"
        )


def _state(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if "Unsupported global" in str(error):
            raise UsageError(
                f"{path.name} holds pickled objects, which are never loaded; save model.state_dict()"
            ) from None
        raise UsageError(f"{path.name} is truncated, or is not a PyTorch state dict or safetensors file") from None
    if not isinstance(state, dict):
        raise UsageError(f"{path.name} is not a state dict; save model.state_dict()")
    return next(
        (state[key] for key in ("state_dict", "model_state_dict", "model") if isinstance(state.get(key), dict)), state
    )


def wrap(model: nn.Module, weights: Path | None) -> Original:
    if weights:
        model, state = copy.deepcopy(model), _state(weights)
        if not any(key.startswith("module.") for key in model.state_dict()):
            nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")  # from DataParallel
        if any(getattr(each, "dtype", None) == torch.float64 for each in state.values()):
            raise UsageError(f"{weights.name} holds float64 weights, and only float32 is supported")
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise UsageError(f"{weights.name} does not fit the model: {' '.join(str(error).split())[:400]}") from None
    return TorchModel(model)
