"""Reading back what the jobs of a result folder found."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from dropbench.errors import UsageError
from dropbench.execution.store import JobEntry, data_path, job_path, read_manifest
from dropbench.messages import unpack
from dropbench.network import Array, Model
from dropbench.privacy import scrubbed

KEYS = ["experiment", "variant", "framework"]
Key = tuple[str, str, str]


class Stored:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)

    @cached_property
    def networks(self) -> dict[tuple[str, str], Model]:
        first = {
            (job.experiment, job.variant): job
            for job in reversed(self.manifest.jobs)
            if job.kind == "train" and self.has(job)
        }
        return {key: Model.model_validate(self.read(job, "model")["model"]) for key, job in reversed(first.items())}

    def checked_networks(self) -> dict[str, Model]:
        """By title, the networks of jobs that train nothing, where these store one as `model`."""
        found: dict[str, Model] = {}
        for job in self.manifest.jobs:
            title = " ".join(dict.fromkeys((job.experiment, job.variant))).strip()
            if title not in found and self.has(job) and (model := self.read(job, "model").get("model")):
                found[title] = Model.model_validate(model)
        return found

    def data(self, experiment: str) -> dict[str, Array]:
        return _read(data_path(self.folder, self.manifest.data[experiment].fingerprint))

    def of_kind(self, kind: str, *only: str) -> Iterator[tuple[JobEntry, dict[str, Any]]]:
        return ((job, self.read(job, *only)) for job in self.manifest.jobs if job.kind == kind and self.has(job))

    def find_model(self, key: Key, repeat: int, fold: int, *parts: str) -> tuple[dict[str, Any], int]:
        """Parts of the stored stack that holds a model, and the model's place in it."""
        for job in self.manifest.jobs:
            if job.kind == "train" and (job.experiment, job.variant, job.framework) == key and self.has(job):
                places = [(member["repeat"], member["fold"]) for member in self.read(job, "members")["members"]]
                if (repeat, fold) in places:
                    return self.read(job, *parts), places.index((repeat, fold))
        raise UsageError(f"no trained model for {', '.join(key)}, repeat {repeat}, fold {fold}; see `models`")

    def has(self, job: JobEntry) -> bool:
        return job_path(self.folder, job.key).exists()

    def read(self, job: JobEntry, *only: str) -> dict[str, Any]:
        return scrubbed(_read(job_path(self.folder, job.key), *only))  # format 1 was written unscrubbed

    def order(self, key: tuple) -> tuple:
        experiments, frameworks = self.manifest.experiments, list(self.manifest.frameworks)
        if key[0] not in experiments or key[2] not in frameworks:
            return (len(experiments),)
        variants = list(experiments[key[0]].variants)
        return list(experiments).index(key[0]), variants.index(key[1]), frameworks.index(key[2])

    def stacks(self, *parts: str) -> Iterator[tuple[Key, dict[str, Any], list[int]]]:
        """Each trained stack, with the places of the models that were asked for."""
        for job, stored in self.of_kind("train", "members", *parts):
            repeats = self.manifest.experiments[job.experiment].repeats
            wanted = [index for index, member in enumerate(stored["members"]) if member["repeat"] < repeats]
            yield (job.experiment, job.variant, job.framework), stored, wanted


def _read(path: Path, *only: str) -> dict[str, Any]:
    try:
        return unpack(path, only or None)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        raise UsageError(f"{path} is damaged or missing; delete it, and run again with the same --out") from None
