"""The checks that need the whole run, and each model's recipe."""

import platform
import sys
from typing import Any

import numpy as np

from dropbench.scripts import data, epochs, rows, shadowing
from dropbench.scripts.data import Overlap
from dropbench.scripts.epochs import Batches
from dropbench.scripts.events import Weight
from dropbench.scripts.losses import Loss
from dropbench.scripts.mistakes import Findings
from dropbench.scripts.places import Place
from dropbench.scripts.recipe import DropoutUse, Recipe, Rows, Spread, Watched, WeightUse
from dropbench.scripts.records import Learner, Site
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.watcher import Watcher

PACKAGES = {"torch": ("torch",), "keras": ("keras", "tensorflow"), "mxnet": ("mxnet",)}
MOST_RECIPES = 50


def conclude(watcher: Watcher, seeds: Seeds, is_whole: bool, failure: tuple[str, Place] | None = None) -> Watched:
    """`is_whole` says that the script ran to its end. If it crashed or hung, `failure` says how."""
    findings, kept = watcher.findings, None
    recipes: list[Recipe] = []
    trained = sorted((each for each in watcher.learners if each.updates), key=lambda each: -each.updates)
    with watcher.guarded():
        if failure:
            for made in watcher.pending[-4:]:
                watcher.judge.misuses(made, watcher.evidence, None)
        watcher.pending = [made for made in watcher.pending if is_whole or not made.site.differentiable]
        watcher.resolve([], final=True)
        if is_whole:
            _check_weights(watcher)
        for learner in trained:
            batches, scorings = _check_learner(watcher, learner, trained, is_whole)
            if learner.shadowed and len(recipes) < MOST_RECIPES:
                recipes.append(_recipe(learner, batches, scorings, findings))
                if len(recipes) == 1 and learner.gathered:
                    kept = _rows(learner, recipes[0], scorings)
        if trained:
            watcher.modes.conclude(trained)
            seeds.conclude()
    if failure:
        findings.failure(*failure)
    elif not trained and not findings.faults:
        _never_trained(watcher)
    elif trained:
        findings.hold("job")
    if watcher.cut:
        findings.note(f"Training was ended after {watcher.limit:,} updates, and what comes later in it is not checked.")
    names = {learner.framework.name for learner in trained or watcher.learners}
    versions = {name: {package: str(sys.modules[package].__version__) for package in PACKAGES[name]} for name in names}
    versions = {name: own | {"python": platform.python_version()} for name, own in versions.items()}
    return Watched(checks=findings.checks(), notes=list(findings.notes), recipes=recipes, versions=versions, rows=kept)


def _never_trained(watcher: Watcher) -> None:
    learning = [site for learner in watcher.learners for site in learner.sites if site.learns]
    if learning and watcher.backward_passes > 1 and watcher.optimizers_made and not watcher.steps:
        watcher.findings.fault("no_update", learning[0].learner.framework.name, watcher.optimizers_made)
    elif watcher.backward_passes:
        cause = "the script never trains in a way that can be watched: no optimizer updates a model's weights"
        watcher.findings.gap("job", cause, fix="dropbench follows a framework's own models and optimizers")
    else:
        cause = "the script never trains: it made no update in PyTorch, Keras (on TensorFlow) or MXNet"
        watcher.findings.gap("job", cause, fix="if it needs arguments to train, give them after --")


def _check_weights(watcher: Watcher) -> None:
    findings = watcher.findings
    for learner in watcher.learners:
        wanted = [weight for weight in learner.weights if weight.trainable and not weight.loaded and weight.used > 1]
        left_out = [weight for weight in wanted if weight.rule is None]
        cut_off = [weight for weight in wanted if weight.rule and not weight.had_gradient]
        if left_out:
            place = learner.places.get("optimizer", watcher.optimizers_made or left_out[0].place)
            findings.fault("weights_not_in_optimizer", learner.framework.name, place, names=_named(left_out))
        if cut_off and not any(weight.had_gradient for weight in learner.weights):  # it steps before the backward pass
            findings.fault("gradients_cleared_early", learner.framework.name, learner.places["optimizer"])
        elif cut_off and not learner.has_idle_output:
            findings.fault("no_gradient", learner.framework.name, cut_off[0].place, names=_named(cut_off))
        if learner.updates:
            findings.hold("trained_weights")
        for weight in learner.weights:
            if weight.max_norm_reversed:
                place = weight.place if learner.framework.name == "keras" else learner.places["optimizer"]
                findings.fault("max_norm_other_axis", learner.framework.name, place)


def _named(weights: list[Weight]) -> str:
    names = ", ".join(dict.fromkeys(weight.name for weight in weights[:4]))
    more = f" and {len(weights) - 4} more" if len(weights) > 4 else ""
    return f"{names}{more} (made at {weights[0].place})" if weights[0].place.line else names + more


def _check_learner(
    watcher: Watcher, learner: Learner, trained: list[Learner], is_whole: bool
) -> tuple[Batches, list[Overlap]]:
    findings, batches = watcher.findings, epochs.batches_of(learner)
    epochs.check_epochs(learner, batches, findings)
    if learner.source in watcher.spent_sources and learner.updates <= (learner.source.batches or 0):
        findings.fault("iterator_not_reset", learner.framework.name, watcher.spent_sources[learner.source])
    epochs.check_schedule(learner, batches, watcher.schedulers, bool(watcher.cut) or not is_whole, findings)
    copies = [each for each in watcher.learners if not each.updates and _original(each, watcher.learners) is learner]
    sites = [site for each in (learner, *copies) for site in each.sites if _scores(site, learner)]
    for site in sites:
        watcher.modes.scored_at(site)
    scorings = data.overlaps(learner, sites)
    data.check_held_out(learner, batches, scorings, findings)
    data.check_scale(learner, scorings, findings)

    place = learner.sites[0].place
    if not is_whole and not sites and learner.dropouts and not watcher.modes.monte_carlo:
        findings.gap("inference_dropout", "the script was ended before it scored the model", fix="give it more --steps")
    if not learner.shadowed:
        findings.gap("updates", "none of a model's updates could be shadowed", place)
    elif not (findings.faults or learner.losses or learner.feeds):
        findings.gap("loss", "the loss is not one that dropbench knows", learner.places.get("loss", place))
    shadowing.conclude(learner, findings)
    if learner.changed_elsewhere:
        findings.note(f"{place}: the script changes the model's weights outside the optimizer.")
    learner.scoring_sites = sites
    return batches, scorings


def _original(copy: Learner, learners: list[Learner]) -> Learner | None:
    """The trained model whose weights an untrained one shares, or was most likely given."""

    def shapes(learner: Learner) -> list:
        return [weight.shape for weight in learner.weights]

    trained = [each for each in learners if each.updates]
    sharing = [each for each in trained if not each.weights.keys().isdisjoint(copy.weights)]
    alike = [each for each in learners[: learners.index(copy)] if each.updates and shapes(each) == shapes(copy)]
    return next(reversed(sharing or alike), None)


def _scores(site: Site, learner: Learner) -> bool:
    """Calls before the first update only try the model out, and a training loop may skip a batch."""
    later = [each for step, each in site.scorings.items() if each.step or (step and site.learner is not learner)]
    if site.serves_training or not later:
        return False
    if not site.learns:
        return True
    unseen = [each for each in data.overlaps(learner, [site]) if each.seen < each.rows / 2]
    return len(unseen) > 1 and any(each.scoring.step >= len(learner.steps) for each in unseen)


def _recipe(learner: Learner, batches: Batches, scorings: list[Overlap], findings: Findings) -> Recipe:
    names = learner.network.names if learner.network else {}
    weights = [weight for weight in learner.weights if weight.first is not None]
    rule = next(weight.rule for weight in weights if weight.rule)
    learning = [site for site in learner.sites if site.first_update]
    shares = [rows * share for rows, share in learner.factors if rows == batches.size]
    places = learner.places | {"layers": weights[0].place, "init": weights[0].place}
    if learner.source and learner.source.place.line:
        places["batches"] = learner.source.place
    lost = findings.has("gradients_cleared_early") or findings.has("no_backward")
    return Recipe(
        framework=learner.framework.name,
        network=learner.network.model if learner.network else None,
        weights=tuple(_use_of(weight, names.get(weight, weight.name)) for weight in weights),
        dropouts=tuple(_dropout_use(index, learner, learning) for index in range(len(learner.dropouts))),
        norms_in_training=not findings.has("batch_norm_off"),
        norms_at_inference=any(norm.on for site in learner.scoring_sites[-1:] for norm in site.norms),
        loss=_loss_of(learner),
        scale=float(f"{np.median(shares):.3g}") if shares else None,
        gradients="lost" if lost else "never_cleared" if findings.has("gradients_never_cleared") else "fresh",
        rule=rule.replace(l2=0.0, weight_decay=0.0),
        clip=learner.clip,
        rates=tuple(learner.rates),
        batches=batches,
        inputs=Spread.of(np.concatenate(learner.some_rows)) if learner.some_rows else None,
        changed_elsewhere=learner.changed_elsewhere,
        lines={topic: str(place) for topic, place in places.items()},
    )


def _use_of(weight: Weight, name: str) -> WeightUse:
    same: dict[str, Any] = {
        key: getattr(weight, key)
        for key in ("role", "shape", "first", "loaded", "l1", "max_norm", "max_norm_reversed", "constraint")
    }
    if weight.rule is None or not (weight.had_gradient or not weight.used):
        return WeightUse(name=name, trained=False, **same)
    same |= {"l2": weight.rule.l2 + weight.l2, "weight_decay": weight.rule.weight_decay}
    return WeightUse(name=name, rate_share=float(f"{weight.rate_share:.4g}"), **same)


def _dropout_use(index: int, learner: Learner, learning: list[Site]) -> DropoutUse:
    call = learner.dropouts[index]

    def on_at(sites: list[Site]) -> list[bool]:
        return [
            bool(each.on)
            for site in sites
            for each in site.dropouts
            if (each.place, each.depth) == (call.place, call.depth)
        ]

    states = on_at(learning)
    return DropoutUse(
        kind=call.kind,
        rate=float(f"{call.rate:.6g}"),
        depth=call.depth,
        shared=len(call.shared),
        in_training="on" if all(states) else "first" if any(states) else "off",
        at_inference=any(on_at(learner.scoring_sites[-1:])),
        where=str(call.place),
    )


def _loss_of(learner: Learner) -> Loss | None:
    if not learner.losses:
        return None
    loss = learner.loss[learner.losses.most_common(1)[0][0]]
    if not loss.class_weights:
        return loss
    largest = max(loss.class_weights.values())
    return loss.replace(
        class_weights={k: round(weight / largest, 3) for k, weight in sorted(loss.class_weights.items())}
    )


def _rows(learner: Learner, recipe: Recipe, scorings: list[Overlap]) -> Rows | None:
    if recipe.loss is None:
        return None
    gathered = learner.gathered[: recipe.batches.per_epoch]
    x, y = (np.concatenate(part)[: recipe.batches.rows] for part in zip(*gathered, strict=True))
    found = Rows(x=x, y=y, first_weights=learner.network.first_weights if learner.network else {})
    held_out = [each for each in scorings if each.seen < each.rows / 2 and each.rows >= data.FEWEST_ROWS]
    for each in sorted(held_out, key=lambda each: each.scoring.step or learner.updates)[::-1]:
        scored = each.scoring.kept and rows.labelled_scoring(learner, each.site, each.scoring, recipe.loss, y)
        if scored and scored[0].shape[1] == x.shape[1]:
            return found.replace(scored_x=scored[0], scored_y=scored[1], scored_outputs=scored[2])
    return found
