"""The checks that need the whole run."""

import platform
import sys

from dropbench.scripts import data, epochs, shadowing
from dropbench.scripts.data import Overlap
from dropbench.scripts.describing import recipe_of, rows_of
from dropbench.scripts.epochs import Batches
from dropbench.scripts.events import Weight
from dropbench.scripts.loss_checks import check_arguments
from dropbench.scripts.places import Place
from dropbench.scripts.recipe import Recipe, Watched
from dropbench.scripts.records import Learner, Site
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.watcher import Watcher

PACKAGES = {"torch": ("torch",), "keras": ("keras", "tensorflow"), "mxnet": ("mxnet",)}
MOST_RECIPES = 50


def conclude(watcher: Watcher, seeds: Seeds, is_whole: bool, failure: tuple[str, Place] | None = None) -> Watched:
    """`is_whole` says that the script ran to its end. If it crashed or hung, `failure` says how."""
    findings, kept = watcher.findings, None
    recipes: list[Recipe] = []
    trained = sorted((each for each in watcher.known.learners if each.updates), key=lambda each: -each.updates)
    with watcher.guarded():
        if failure:
            for made in watcher.pending[-4:]:
                check_arguments(made, watcher.evidence, findings)
        watcher.pending = [made for made in watcher.pending if is_whole or not made.site.differentiable]
        watcher.resolve([], final=True)
        if is_whole:
            _check_weights(watcher)
        for learner in trained:
            batches, scorings = _check_learner(watcher, learner, is_whole)
            if learner.shadowed and len(recipes) < MOST_RECIPES:
                recipes.append(recipe_of(learner, batches, findings))
                if len(recipes) == 1 and learner.gathered:
                    kept = rows_of(learner, recipes[0], scorings)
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
    names = {learner.framework.name for learner in trained or watcher.known.learners}
    versions = {name: {package: str(sys.modules[package].__version__) for package in PACKAGES[name]} for name in names}
    versions = {name: own | {"python": platform.python_version()} for name, own in versions.items()}
    return Watched(checks=findings.checks(), notes=list(findings.notes), recipes=recipes, versions=versions, rows=kept)


def _never_trained(watcher: Watcher) -> None:
    learning = [site for learner in watcher.known.learners for site in learner.sites if site.learns]
    if learning and watcher.backward_passes > 1 and watcher.known.optimizers_made and not watcher.pace.steps:
        watcher.findings.fault("no_update", learning[0].learner.framework.name, watcher.known.optimizers_made)
    elif watcher.backward_passes:
        cause = "the script never trains in a way that can be watched: no optimizer updates a model's weights"
        watcher.findings.gap("job", cause, fix="dropbench follows a framework's own models and optimizers")
    else:
        cause = "the script never trains: it made no update in PyTorch, Keras (on TensorFlow) or MXNet"
        fix = "if it needs arguments to train, give them after --; if it is an adapter, give it with --adapter"
        watcher.findings.gap("job", cause, fix=fix)


def _check_weights(watcher: Watcher) -> None:
    findings = watcher.findings
    for learner in watcher.known.learners:
        wanted = [weight for weight in learner.weights if weight.trainable and not weight.loaded and weight.used > 1]
        left_out = [weight for weight in wanted if weight.rule is None]
        cut_off = [weight for weight in wanted if weight.rule and not weight.had_gradient]
        if left_out:
            place = learner.places.get("optimizer", watcher.known.optimizers_made or left_out[0].place)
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


def _check_learner(watcher: Watcher, learner: Learner, is_whole: bool) -> tuple[Batches, list[Overlap]]:
    findings, batches = watcher.findings, epochs.batches_of(learner)
    epochs.check_epochs(learner, batches, findings)
    if learner.source in watcher.known.spent_sources and learner.updates <= (learner.source.batches or 0):
        findings.fault("iterator_not_reset", learner.framework.name, watcher.known.spent_sources[learner.source])
    epochs.check_schedule(learner, batches, watcher.known.schedulers, bool(watcher.cut) or not is_whole, findings)
    learners = watcher.known.learners
    copies = [each for each in learners if not each.updates and _original(each, learners) is learner]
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
