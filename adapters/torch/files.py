"""PyTorch's weights files. Only tensors are ever unpickled."""

from pathlib import Path

import torch
from torch import Tensor, nn

from dropbench.errors import UsageError, brief

INSIDE_A_CHECKPOINT = ("state_dict", "model_state_dict", "model", "net")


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
    return next((each for each in map(state.get, INSIDE_A_CHECKPOINT) if isinstance(each, dict)), state)


def load_weights(model: nn.Module, path: Path) -> None:
    state = _state(path)
    for prefix in ("module.", "_orig_mod."):  # from DataParallel and torch.compile
        if not any(key.startswith(prefix) for key in model.state_dict()):
            nn.modules.utils.consume_prefix_in_state_dict_if_present(state, prefix)
    if any(getattr(each, "dtype", None) == torch.float64 for each in state.values()):
        raise UsageError(f"{path.name} holds float64 weights, and only float32 is supported")
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UsageError(f"{path.name} does not fit the model: {brief(error)}") from None
