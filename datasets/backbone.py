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

    from dropbench.adapters.torch.stacks import Linear

    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        model, loading = AutoModel.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:
        raise UsageError(f"--backbone: no image model with safetensors weights in {folder}: {brief(error)}") from None
    missing = loading["missing_keys"]
    if hasattr(model, "vision_model"):  # of a model of images and text, such as CLIP, the part for images
        model = model.vision_model
        missing = [name.removeprefix("vision_model.") for name in missing if name.startswith("vision_model.")]
    if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would hide a random part of each image
        model.config.mask_ratio = 0.0
    if untrained := [name for name in missing if not name.startswith("pooler.")]:
        raise UsageError(f"--backbone: its weights lack {untrained[0]}; choose another")
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear  # the same layer, on the faster kernels
    return processor, model.float(), not missing


class Features(Frozen):
    rows: Array


class ComputeFeatures(Job[Features]):
    folder: str
    files: list[str]

    def run(self, host: Host) -> Features:
        import torch

        processor, model, has_pooler = _load(self.folder)
        images, kind = list(map(open_image, self.files)), model.config.model_type
        try:
            with torch.inference_mode():
                inputs = [processor(image, return_tensors="pt").pixel_values for image in images]
                batches = [torch.cat(inputs)] if len({each.shape for each in inputs}) == 1 else inputs
                rows = torch.cat([_pooled(model, batch, has_pooler) for batch in batches]).numpy()
                again = rows[0] if self.folder in host.kept else _pooled(model, inputs[0], has_pooler).numpy()[0]
        except Exception as error:
            raise UsageError(
                f"--backbone: this {kind} model gives no features of an image alone: {brief(error)}"
            ) from None
        if not np.allclose(again, rows[0], atol=1e-3 * np.abs(again).max()):
            raise UsageError(f"--backbone: this {kind} model gives an image other features each time; choose another")
        host.kept[self.folder] = "repeats its features"
        return Features(rows=rows)


def _pooled(model: Any, pixels: Any, has_pooler: bool) -> Any:
    """One vector for each image. A classifier's checkpoint often has no pooler, which would then be random."""
    found = model(pixel_values=pixels)
    pooled = getattr(found, "pooler_output", None) if has_pooler else None
    values = found.last_hidden_state if pooled is None else pooled
    if values.ndim == 4:  # a map for each channel
        return values.mean((2, 3))
    if pooled is not None:
        return pooled.flatten(1)
    has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
    return values[:, 0] if has_class_token else values.mean(1)
