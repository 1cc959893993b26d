"""PyTorch models, read by recording one call in each mode."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from dropbench.errors import UsageError, brief
from dropbench.network import Array, BatchNorm, Dropout, Layer, renumbered
from dropbench.porting.portable import Chain, Original, Portable, refuse

from .calls import ROWS, Recorder

MODELS = (nn.Module,)


def _check_module(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.BatchNorm1d) and module.momentum is None:
        refuse(name, "its running statistics are a cumulative average")
    own, built_in = list(module.parameters(recurse=False)), type(module).__module__.startswith("torch.nn.")
    if own and built_in and not isinstance(module, nn.Linear | nn.BatchNorm1d | nn.ParameterList):
        refuse(name, f"it is a {type(module).__name__}")
    if any(each.dtype != torch.float32 for each in own):
        refuse(name, "its weights are not float32")


def _without_dropout(chain: Chain) -> dict[int, Layer]:
    return {index: layer for index, layer in enumerate(chain.layers) if not isinstance(layer, Dropout)}


class TorchModel(Original):
    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def describe(self) -> Portable:
        for name, module in self.model.named_modules():
            _check_module(name, module)
        inference, training = self._record(training=False), self._record(training=True)
        chain = training.chain
        old, new = (_without_dropout(each.chain) for each in (inference, training))
        if list(old.values()) != list(new.values()):
            raise UsageError("the model has other layers in training than at inference, which is not supported")
        if unfrozen := inference.layers(BatchNorm, acting=True):
            refuse(unfrozen[0], "it uses the batch's statistics at inference")
        if chain.final != inference.chain.final:
            chain.notes.append("its softmax depends on the mode; the layers are taken as they are at inference")
        chain.final = inference.chain.final
        # The pass in training mode has moved its running statistics.
        chain.weights = renumbered(inference.chain.weights, zip(old, new, strict=True))
        chain.stuck_on, chain.stuck_off = inference.layers(Dropout, acting=True), training.layers(Dropout, acting=False)
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Dropout) and module.p and name not in chain.names:
                chain.stuck_off.append(name)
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

    def _record(self, training: bool) -> Recorder:
        """The input's width is not declared anywhere, so each width that the weights suggest is tried."""
        errors, matrices = [], [each for each in self.model.parameters() if each.ndim == 2]
        if not matrices:
            raise UsageError("the model has no dense layer")
        for width in dict.fromkeys(size for matrix in matrices for size in matrix.shape[::-1]):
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
        raise UsageError(f"the model does not run on a batch of flat rows: {errors[0][:300]}")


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
                f"{path.name} holds pickled objects, which are never loaded; save a state_dict()"
            ) from None
        raise UsageError(f"{path.name} is truncated, or is not a PyTorch state dict or safetensors file") from None
    if not isinstance(state, dict):
        raise UsageError(f"{path.name} is not a state dict; save model.state_dict()")
    inside = (state.get(key) for key in ("state_dict", "model_state_dict", "model"))  # of a training checkpoint
    return next((each for each in inside if isinstance(each, dict)), state)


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
            raise UsageError(f"{weights.name} does not fit the model: {brief(error)}") from None
    return TorchModel(model)
