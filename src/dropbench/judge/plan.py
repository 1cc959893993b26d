"""The checks that must hold before a network counts as proven."""

from collections.abc import Iterable

from dropbench.judge.findings import Check, skipped
from dropbench.network import Model


def at_inference(model: Model) -> list[str]:
    checks = ["same_outputs", "predictions", "inference_repeat"]
    return [*checks, "inference_dropout", "inference_no_dropout"] if model.noise else checks


def in_training(model: Model, stack: bool) -> list[str]:
    checks = ["first_weights", "layer_outputs", "loss", "gradients", "updates", "fast_loop"]
    if model.has("batch_norm"):
        checks.append("running_statistics")
    if any(layer.is_random for layer in model.noise.values()):
        checks += ["mask_rate", "mask_freshness"] if stack else ["mask_rate", "mask_freshness", "seed"]
    return checks


def completed(checks: list[Check], plan: Iterable[str]) -> list[Check]:
    """With each check of the plan that is missing, as not proven. After a failure they would add nothing."""
    if any(check.status == "fail" for check in checks):
        return [check for check in checks if check.status != "skipped"]
    present = {check.check for check in checks}
    return [*checks, *(skipped(name, "it did not run") for name in plan if name not in present)]
