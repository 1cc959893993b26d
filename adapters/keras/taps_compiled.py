"""`fit` and `tf.function`. A compiled step runs eagerly when it is shadowed, and else does what it did then."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers.trainer import Trainer
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from dropbench.execution.patches import Patches
from dropbench.scripts import places
from dropbench.scripts.events import Batch, Known, Source
from dropbench.scripts.places import Place
from dropbench.scripts.records import Look, Site
from dropbench.scripts.watcher import Watcher

from .taps_tensors import tensors_in


@dataclass
class Plan:
    """What a function did when it last ran eagerly."""

    arguments: list = field(default_factory=list)
    passes: list[tuple[Site, int | None]] = field(default_factory=list)  # with the argument that was the input
    differentiates: bool = False
    updates: list[Callable[[], None]] = field(default_factory=list)  # each reports one


@dataclass
class Fit:
    model: keras.Model
    source: Source | None = None
    length: int | None = None
    batches: int = 0


class CompiledTaps:
    def __init__(self, watcher: Watcher, patches: Patches, rest: Callable[[], None]) -> None:
        self.watcher, self.rest = watcher, rest
        self.plans: Known[dict[tuple, Plan] | bool] = Known()  # False for a library's own functions
        self.plan: Plan | None = None  # of the eager run under way
        self.compiled_at: Known[Place] = Known()
        self.fit: Fit | None = None
        self.position = 0
        patches.around(Function, "__call__", self._call)
        patches.before(Trainer, "compile", lambda model, *_, **__: self.compiled_at.set(model, places.here()))
        patches.around(trainer.TensorFlowTrainer, "fit", self._fit)
        patches.around(trainer.TFEpochIterator, "__init__", self._iterator_made)
        for kind in ("train", "test"):
            patches.around(trainer.TensorFlowTrainer, f"make_{kind}_function", self._batch_by_batch(f"{kind}_function"))

    def loss_place(self) -> Place:
        is_stock = self.fit is not None and type(self.fit.model).train_step is trainer.TensorFlowTrainer.train_step
        return (self.fit and is_stock and self.compiled_at.get(self.fit.model)) or places.here()

    def _fit(self, original: Callable, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        outer, self.fit = self.fit, Fit(model)
        try:
            return original(model, *args, **kwargs)
        finally:
            self.fit = outer

    def _iterator_made(self, original: Callable, iterator: Any, /, *args: Any, **kwargs: Any) -> None:
        original(iterator, *args, **kwargs)
        if self.fit and self.fit.source is None:
            adapter, given = iterator.data_adapter, iterator.steps_per_epoch
            rows, shuffled = getattr(adapter, "_num_samples", None), getattr(adapter, "_shuffle", None)
            batches = given if given and given > 1 else adapter.num_batches
            shuffled = None if rows is None else bool(shuffled)
            self.fit.source = Source(None if given else rows, batches, shuffled, places.here())
            self.fit.length = given or batches

    def _batch_by_batch(self, name: str) -> Callable:
        """Keras' function draws its batches inside the graph. Given them one at a time, it does the same work."""

        def make(original: Callable, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
            result = original(model, *args, **kwargs)
            function = getattr(model, name)
            if not isinstance(function, _Stepper):
                stepper = _Stepper(self, function, model, name == "train_function")
                setattr(model, name, stepper)
                self.watcher.at_end.append(stepper.retire)
            return result

        return make

    def passed(self, site: Site, x: Any) -> None:
        if self.plan is not None:
            arguments = [] if x is None else self.plan.arguments
            same = (i for i, each in enumerate(arguments) if each is x or _is_equal(each, x))
            self.plan.passes.append((site, next(same, None)))

    def differentiated(self) -> None:
        if self.plan is not None:
            self.plan.differentiates = True

    def _call(self, original: Callable, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        watcher = self.watcher
        if (plans := self.plans.get(function)) is None:
            plans = self.plans.set(function, {} if _is_watched(function) else False)
        if not isinstance(plans, dict) or not tf.executing_eagerly() or watcher.looks_away:
            return original(function, *args, **kwargs)
        if self.plan is not None or watcher.current is not None:
            return _eagerly(function, args, kwargs)
        flat = tf.nest.flatten([args, kwargs])
        given = [each for each in flat if isinstance(each, tf.Tensor | np.ndarray)]
        others = [id(each) for each in flat if isinstance(each, bool | keras.Layer | keras.Optimizer)]
        key = (places.route(), record.could_possibly_record(), *others)
        plan = plans.get(key)
        if plan is not None and not plan.passes and not plan.updates:
            return original(function, *args, **kwargs)
        watcher.batch = watcher.batch or Batch(given)
        if plan is not None:
            inputs = [None if index is None else given[index] for _, index in plan.passes]
            looks = [self._look(site, x) for (site, _), x in zip(plan.passes, inputs, strict=True)]
            if Look.CLOSE not in looks and not (plan.updates and watcher.pace.wants_update):
                return self._replay(plan, inputs, looks, lambda: original(function, *args, **kwargs))
        plans[key] = self.plan = Plan(given)
        try:
            return _eagerly(function, args, kwargs)
        finally:
            plans[key].arguments, self.plan, watcher.batch = [], None, None

    def _look(self, site: Site, x: Any) -> Look:
        return self.watcher.pace.look(site, max(site.sizes, default=0) if x is None or not len(x.shape) else x.shape[0])

    def _replay(self, plan: Plan, inputs: list, looks: list[Look], call: Callable) -> Any:
        watcher = self.watcher
        self.rest()
        if plan.updates and watcher.cut:
            watcher.refuse_past_the_limit([site.learner for site, _ in plan.passes])
        passes = [watcher.begin(site, x, look) for (site, _), x, look in zip(plan.passes, inputs, looks, strict=True)]
        with watcher.within():
            result = call()
        for made in filter(None, passes):
            if plan.differentiates and made.site.learns:
                watcher.reach(made)
            elif not plan.differentiates and len(passes) == 1:
                outputs = [each for each in tensors_in(result) if len(each.shape)]
                watcher.end(made, outputs if outputs and outputs[0].shape[0] == made.rows else [])
                made.handles = [(None, each) for each in outputs]
        if plan.differentiates:
            watcher.backward_ended({}, {})
        for report in plan.updates:
            report()
        return result


class _Stepper:
    def __init__(self, taps: CompiledTaps, function: Callable, model: keras.Model, trains: bool) -> None:
        self.taps: CompiledTaps | None = taps
        self.function, self.trains = function, trains
        self.model: Any = weakref.proxy(model)

    def retire(self) -> None:
        self.taps = None

    def __call__(self, iterator: Iterator) -> Any:
        if (taps := self.taps) is None:
            return self.function(iterator)
        logs, watcher, fit = None, taps.watcher, taps.fit if self.trains else None
        for data in islice(iterator, self.model.steps_per_execution):
            watcher.batch = Batch(tensors_in(data))
            if fit:
                taps.position = fit.batches % fit.length if fit.length else fit.batches
                watcher.batch = watcher.batch._replace(source=fit.source, position=taps.position)
                fit.batches += 1
            cuts = watcher.cut.total()
            logs = self.function(iter([data]))
            if watcher.cut.total() > cuts:
                self.model.stop_training = True
                break
        if logs is None:
            raise StopIteration
        return logs


def _is_watched(function: Function) -> bool:
    inner = inspect.unwrap(function.python_function)
    code = getattr(inner, "__code__", None)
    if isinstance(getattr(inner, "__self__", inner), keras.Layer):
        return True
    return code is not None and (code.co_filename == trainer.__file__ or places.is_users(code.co_filename))


def _is_equal(one: Any, other: Any) -> bool:
    return one.shape == other.shape and np.array_equal(one, other)  # the shapes first, as that copies nothing


def _eagerly(function: Function, args: tuple, kwargs: dict) -> Any:
    def is_numpy(value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    if any(map(is_numpy, tf.nest.flatten([args, kwargs]))):
        args, kwargs = tf.nest.map_structure(lambda each: tf.constant(each) if is_numpy(each) else each, (args, kwargs))
    return function.python_function(*args, **kwargs)
