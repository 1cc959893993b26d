"""The job that runs a frozen backbone on images, in a PyTorch worker."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dropbench.errors import UsageError, brief
from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.network import Array


def open_image(file: str) -> Image.Image:
    """Upright, in 8-bit colour, with anything transparent over white."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except Exception as error:
        raise UsageError(f"{file} cannot be read as an image ({error}); mend or remove it") from None


@cache
def _load(folder: str) -> tuple[Any, Any, bool]:
    """The image processor, the model, and whether its pooler was trained."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    from dropbench.adapters.torch.adapter import Linear

    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        model, loading = AutoModel.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:
        raise UsageError(f"--backbone: no image model with safetensors weights in {folder}: {brief(error)}") from None
    if untrained := [name for name in loading["missing_keys"] if not name.startswith("pooler.")]:
        raise UsageError(f"--backbone: its weights lack {untrained[0]}; choose another")
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear  # the same layer, on the faster kernels
    return processor, model.float(), not loading["missing_keys"]


class Features(Frozen):
    rows: Array


class ComputeFeatures(Job[Features]):
    folder: str
    files: list[str]

    def run(self, host: Host) -> Features:
        import torch

        processor, model, has_pooler = _load(self.folder)
        with torch.inference_mode():
            inputs = torch.cat([processor(open_image(file), return_tensors="pt").pixel_values for file in self.files])
            found = model(pixel_values=inputs)
        # A classifier's checkpoint often has no pooler, which would then be random. Its first token serves.
        pooled = getattr(found, "pooler_output", None) if has_pooler else None
        return Features(rows=(found.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1).numpy())
