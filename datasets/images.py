"""A folder of images for each class, as the features of a frozen backbone. Features are cached by content."""

import hashlib
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import platformdirs
from PIL import Image
from rich.console import Console
from rich.progress import track

from dropbench.errors import UsageError
from dropbench.execution.folders import write_whole
from dropbench.execution.frameworks import parse_framework
from dropbench.execution.pool import Pool
from dropbench.study.data import MAX_CLASSES, Dataset
from dropbench.study.encoding import Encoding
from dropbench.study.experiment import Data

from .backbone import ComputeFeatures

# Self-supervised, so its features suit more than ImageNet's classes; small enough for a laptop; Apache 2.0.
DEFAULT_BACKBONE = "facebook/dinov2-small"
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".ppm", ".pgm", ".avif", ".heic"),
)
HELD_OUT = ("validation", "valid", "val", "test")
MAX_IMAGES = 200_000
IMAGES_AT_ONCE = 16


def load(data: Data) -> Dataset:
    root, notes = Path(str(data.path)), list[str]()
    parts = {folder.name.lower(): folder for folder in _folders(root)}
    train = parts.get("train") or parts.get("training")
    held_out = [parts[name] for name in HELD_OUT if name in parts] if train else []
    found = [_labelled(folder, notes) for folder in (train or root, *held_out[:1])]
    notes += [f"The scores are those on {folder.name}/." for folder in held_out[:1]]
    notes += [f"{folder.name}/ is left untouched, for a final test." for folder in held_out[1:]]
    classes = sorted({label.casefold(): label for label in reversed(found[0].values())}.values(), key=str.casefold)
    numbers = {label.casefold(): number for number, label in enumerate(classes)}
    if not 2 <= len(classes) <= MAX_CLASSES:
        advice = "" if classes else "; for a table, name its file"
        raise UsageError(
            f"{train or root} needs a folder of images for each of 2 to {MAX_CLASSES} classes, "
            f"and has {len(classes)}{advice}"
        )
    if unseen := [label for label in found[-1].values() if label.casefold() not in numbers]:
        raise UsageError(f"the class {unseen[0]!r} has no training images; rename or remove its folder")
    if not found[-1]:
        raise UsageError(f"{held_out[0]} has no folders of images; fill it or remove it")
    if (count := sum(map(len, found))) > MAX_IMAGES:
        raise UsageError(f"{root} has {count:,} images, and the limit is {MAX_IMAGES:,}; use a sample")

    digests = {path: _digest([path]) for labelled in found for path in labelled}
    tested = {digests[path] for path in found[1]} if held_out else set()
    if leaked := [path for path in found[0] if digests[path] in tested]:
        notes.append(f"Training images left out, as they are also in {held_out[0].name}/: {len(leaked):,}.")
        found[0] = {path: label for path, label in found[0].items() if digests[path] not in tested}
    labels = {path: label for labelled in found for path, label in labelled.items()}
    backbone = data.backbone or DEFAULT_BACKBONE
    x, identity = _features({path: digests[path] for path in labels}, backbone)
    copies, groups = np.unique([digests[path] for path in labels], return_inverse=True)
    notes.insert(
        0, f"{len(x):,} images in {len(classes)} classes, as {x.shape[1]:,} features of {Path(backbone).name}."
    )
    return Dataset(
        x=x,
        y=np.array([numbers[label.casefold()] for label in labels.values()]),
        classes=tuple(classes),
        standardize=True,
        train_rows=len(found[0]) if held_out else None,
        groups=groups if len(copies) < len(x) else None,  # copies of an image stay in one fold
        encoding=Encoding(labels=tuple(classes), backbone=backbone, backbone_digest=identity),
        notes=tuple(notes),
    )


def new_features(root: Path, backbone: str, encoding: Encoding, notes: list[str]) -> tuple[np.ndarray, list[str]]:
    """The features of one image, or of all that are in a folder at any depth; and their names."""
    paths = _images(root, notes) if root.is_dir() else [root]
    if not paths or not paths[0].is_file() or paths[0].suffix.lower() not in EXTENSIONS:
        raise UsageError(f"this model takes images, and {root} has none")
    if len(paths) > MAX_IMAGES:
        raise UsageError(f"{root} has {len(paths):,} images, and the limit is {MAX_IMAGES:,}; give them in parts")
    if _identity(_backbone_folder(backbone)) != encoding.backbone_digest:
        raise UsageError(f"the backbone {backbone} has changed since the sweep; restore it, or sweep again")
    x, _ = _features({path: _digest([path]) for path in paths}, backbone)
    return x, [path.relative_to(root if root.is_dir() else root.parent).as_posix() for path in paths]


def _hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _folders(parent: Path) -> list[Path]:
    if not parent.is_dir():
        raise UsageError(f"there is no folder {parent}")
    return sorted(path for path in parent.iterdir() if path.is_dir() and not _hidden(path.name))


def _labelled(parent: Path, notes: list[str]) -> dict[Path, str]:
    return {path: path.relative_to(parent).parts[0] for path in _images(parent, notes, _folders(parent))}


def _images(parent: Path, notes: list[str], folders: list[Path] | None = None) -> list[Path]:
    """The images under `parent`, or under these of its folders."""
    found = (path for folder in ([parent] if folders is None else folders) for path in sorted(folder.rglob("*")))
    files = [path for path in found if path.is_file() and not any(map(_hidden, path.relative_to(parent).parts))]
    if stray := [path for path in files if path.suffix.lower() not in EXTENSIONS]:
        notes.append(f"Files in {parent.name}/ left out, as they are not images: {len(stray):,}.")
    return [path for path in files if path.suffix.lower() in EXTENSIONS]


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:32]


def _backbone_folder(name: str) -> Path:
    if find_spec("transformers") is None or find_spec("torch") is None:
        raise UsageError("images need a backbone; install dropbench with the extra [images]")
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download

    try:
        # Only these are fetched, so no code and no pickle comes along.
        files = [
            hf_hub_download(name, file) for file in ("config.json", "preprocessor_config.json", "model.safetensors")
        ]
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise UsageError(f"--backbone: {name} is no folder, and cannot be fetched from Hugging Face: {cause}") from None
    return Path(files[-1]).parent


def _identity(folder: Path) -> str:
    return _digest(sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors")))


def _features(digests: dict[Path, str], backbone: str) -> tuple[np.ndarray, str]:
    """A row for each image, and a digest of the backbone."""
    folder = _backbone_folder(backbone)
    identity = _identity(folder)
    cache = platformdirs.user_cache_path("dropbench") / "pooled-features" / identity
    wanted = list({digest: path for path, digest in digests.items() if not (cache / f"{digest}.npy").exists()}.values())
    for path in wanted:  # most damage shows at once, before minutes of work
        try:
            Image.open(path).close()
        except Exception:
            raise UsageError(f"{path} cannot be read as an image; convert it to JPEG or PNG, or remove it") from None

    def compute(paths: list[Path]) -> None:
        job = ComputeFeatures(folder=str(folder), files=list(map(str, paths)))
        for path, row in zip(paths, pool.call(torch, job).rows, strict=True):
            np.save(buffer := io.BytesIO(), row)
            write_whole(cache / f"{digests[path]}.npy", buffer.getvalue())

    batches = [wanted[start : start + IMAGES_AT_ONCE] for start in range(0, len(wanted), IMAGES_AT_ONCE)]
    torch, pool = parse_framework("torch"), Pool()
    with ThreadPoolExecutor(pool.cores) as threads, pool:
        title, console = f"features of {len(wanted):,} images", Console(file=sys.stderr)
        list(track(threads.map(compute, batches), title, total=len(batches), console=console, disable=not batches))
    return np.stack([np.load(cache / f"{digest}.npy") for digest in digests.values()]), identity
