"""From what was seen of a model to its recipe, and to the rows that `compare` trains it on again."""

from typing import Any

import numpy as np

from dropbench.scripts import data, rows
from dropbench.scripts.data import Overlap
from dropbench.scripts.epochs import Batches
from dropbench.scripts.events import DropoutCall, Weight
from dropbench.scripts.findings import Findings
from dropbench.scripts.losses import Loss
from dropbench.scripts.recipe import Clipping, DropoutUse, Handover, Recipe, Rows, Schedule, Spread, WeightUse
from dropbench.scripts.records import Learner, Site
from dropbench.scripts.stints import as_shares, peak


def recipe_of(learner: Learner, batches: Batches, findings: Findings) -> Recipe:
    names = learner.network.names if learner.network else {}
    weights = [weight for weight in learner.weights if weight.first is not None]
    held = [weight for weight in weights if weight.rule]
    lead = next((each for each in held if _is_trained(each) and peak(learner.history(each).curve("rate"))), held[0])
    learning = [site for site in learner.sites if site.first_update]
    shares = [rows * share for rows, share in learner.factors if rows == batches.size]
    places = learner.places | {"layers": weights[0].place, "init": weights[0].place}
    if learner.source and learner.source.place.line:
        places["batches"] = learner.source.place
    lost = findings.has("gradients_cleared_early") or findings.has("no_backward")
    return Recipe(
        framework=learner.framework.name,
        network=learner.network.model if learner.network else None,
        weights=tuple(_use_of(weight, names.get(weight, weight.name), learner, lead) for weight in weights),
        dropouts=tuple(_dropout_use(call, learner, learning) for call in learner.dropouts),
        norms_in_training=not findings.has("batch_norm_off"),
        norms_at_inference=any(norm.on for site in learner.scoring_sites[-1:] for norm in site.norms),
        loss=_loss_of(learner),
        scale=float(f"{np.median(shares):.3g}") if shares else None,
        gradients="lost" if lost else "never_cleared" if findings.has("gradients_never_cleared") else "fresh",
        rates=learner.history(lead).rates(learner.updates),
        batches=batches,
        inputs=Spread.of(np.concatenate(learner.some_rows)) if learner.some_rows else None,
        gradients_changed=learner.gradients_changed,
        changed_elsewhere=learner.changed_elsewhere,
        lines={topic: str(place) for topic, place in places.items()},
    )


def _is_trained(weight: Weight) -> bool:
    return weight.rule is not None and (weight.had_gradient or not weight.used)


def _use_of(weight: Weight, name: str, learner: Learner, lead: Weight) -> WeightUse:
    """`lead` is the weight whose rates are the recipe's."""
    fields = ("role", "shape", "first", "loaded", "l1", "max_norm", "max_norm_reversed", "constraint")
    same: dict[str, Any] = {field: getattr(weight, field) for field in fields}
    rule = weight.rule if _is_trained(weight) else lead.rule
    assert rule
    same |= {"name": name, "rule": rule.replace(l2=0.0, weight_decay=0.0)}
    if not _is_trained(weight):
        return WeightUse(trained=False, **same)
    history, updates = learner.history(weight), learner.updates
    rates, common = history.rates(updates), learner.history(lead).rates(updates)
    curves = history.moving()
    if peak(rates) and as_shares(rates) != as_shares(common):
        curves["rate"] = as_shares(rates)
    later = [(start, new.replace(l2=new.l2 + weight.l2)) for start, new in history.later_rules()]
    return WeightUse(
        l2=rule.l2 + weight.l2,
        weight_decay=rule.weight_decay,
        rate_share=float(f"{peak(rates) / peak(common):.4g}") if peak(common) else 1.0,
        schedules={setting: Schedule(curve=curve, updates=updates) for setting, curve in curves.items()},
        handovers=tuple(Handover(after=start / updates, rule=new) for start, new in later),
        clip=_clipping(weight, learner),
        steps=round(history.steps(), 2),
        **same,
    )


def _clipping(weight: Weight, learner: Learner) -> Clipping | None:
    if (clip := weight.clip) is None:
        return None
    found = Clipping(kind=clip.kind, limit=clip.limit, order=f"{clip.order:g}")
    if clip.kind != "norm" or not clip.weights:
        return found
    if len(clip.weights) == 1:
        return found.replace(kind="each_norm")
    is_in = [each.identity in clip.weights for each in learner.weights if _is_trained(each)]
    return found if all(is_in) else found.replace(group=is_in.index(True))


def _dropout_use(call: DropoutCall, learner: Learner, learning: list[Site]) -> DropoutUse:
    def on_at(sites: list[Site]) -> list[bool]:
        calls = (each for site in sites for each in site.dropouts)
        return [bool(each.on) for each in calls if (each.place, each.depth) == (call.place, call.depth)]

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
    shares = {label: round(weight / largest, 3) for label, weight in sorted(loss.class_weights.items())}
    return loss.replace(class_weights=shares)


def rows_of(learner: Learner, recipe: Recipe, scorings: list[Overlap]) -> Rows | None:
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
