"""Tells the watcher what a Gluon script does. A hybridized block runs as plain operators in the shadowed steps."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import loss as losses
from mxnet.ndarray import register

from dropbench.execution.patches import Patches
from dropbench.scripts import places
from dropbench.scripts.events import Batch, Known, LossCall, Source, Weight
from dropbench.scripts.losses import through
from dropbench.scripts.pace import MOST_UNREACHED
from dropbench.scripts.records import Pass
from dropbench.scripts.seeds import Seeds
from dropbench.scripts.shadowing import recorded
from dropbench.scripts.watcher import Watcher

from .recorder import record
from .taps_module import ModuleTaps
from .taps_optimizers import OptimizerTaps
from .taps_tensors import MXNET, array, arrays_in, backward_pass, dropout_call, norm_calls, squash_of, weight_of

LOSSES = {
    losses.SoftmaxCrossEntropyLoss: "cross_entropy",
    losses.SigmoidBinaryCrossEntropyLoss: "binary",
    losses.L2Loss: "squared",
    losses.L1Loss: "absolute",
    losses.HuberLoss: "huber",
}


class Taps:
    def __init__(self, watcher: Watcher, patches: Patches, seeds: Seeds) -> None:
        self.watcher = watcher
        self.has_weights: Known[bool] = Known()
        self.spent: Known[bool] = Known()
        self.blocks: list[gluon.Block] = []  # whose calls are under way in a close pass
        OptimizerTaps(watcher, patches, ModuleTaps(watcher, patches))
        patches.around(gluon.Block, "__call__", self._call)
        patches.before(gluon.Block, "__init__", lambda block, *_, **__: watcher.layer_made(block))
        patches.before(gluon.Parameter, "__init__", lambda *_, **__: watcher.weights_made())
        patches.around(gluon.nn.Dropout, "__init__", self._dropout_made)
        for name in ("_load_init", "set_data"):
            patches.before(gluon.Parameter, name, lambda parameter, *_, **__: watcher.known.loaded.set(parameter, True))
        patches.set(register, "_imperative_invoke", partial(self._invoke, register._imperative_invoke))
        for name in ("reshape", "__getitem__", "detach", "as_in_context"):  # these are no operators
            patches.before(nd.NDArray, name, self._viewed)
        patches.around(nd.NDArray, "backward", self._backward)
        patches.around(autograd, "backward", self._backward)
        patches.around(gluon.data.DataLoader, "__iter__", self._loader)
        patches.around(mx.io.NDArrayIter, "next", self._next)
        seeds.tap("mx.random.seed", mx.random, "seed", "mxnet")

    def _dropout_made(self, original: Callable, layer: gluon.nn.Dropout, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        self.watcher.dropout_made("mxnet", layer, float(layer._rate))

    def _call(self, original: Callable, block: gluon.Block, /, *args: Any) -> Any:
        watcher = self.watcher
        if watcher.looks_away or not (inputs := arrays_in(args)):
            return original(block, *args)
        if watcher.current is not None:
            return self._inner(original, block, args)
        if (has_weights := self.has_weights.get(block)) is None:
            has_weights = self.has_weights.set(block, bool(block.collect_params().keys()))
        if not has_weights:
            watcher.modes.layer_called(block)
            if type(block) in LOSSES and watcher.is_close:
                self._loss(block, inputs)
            return original(block, *args)
        site = watcher.known.site(MXNET, block, autograd.is_training(), autograd.is_recording())
        made = watcher.begin(site, inputs[0])
        with watcher.within():
            if made and made.close:
                result = self._closely(made, partial(self._inner, original, block, args), block, args)
            else:
                result = original(block, *args)
        if not made:
            return result
        heads = watcher.end(made, arrays_in(result))
        if not site.differentiable or not heads:
            return result
        # The gradient at an output is that of a zero which is added to it.
        probes = {id(output): _probe(output) for _, output, _ in heads}
        made.handles = [(head, probes[id(output)]) for head, output, _ in heads]
        with watcher.within():
            return _mapped(lambda each: each + probes[id(each)] if id(each) in probes else each, result)

    def _closely(self, made: Pass, call: Callable, model: gluon.Block, args: tuple) -> Any:
        for block in _blocks(model):
            if isinstance(block, gluon.nn.Dropout) and block._rate and not self.watcher.known.from_the_start:
                self.watcher.modes.dropout_found(block, block.name, made.site)
        self.blocks = []
        with _as_operators(model, args):
            return recorded(made, call, lambda once: record(model, once, arrays_in(args)), self.watcher.findings)

    def _inner(self, original: Callable, block: gluon.Block, args: tuple) -> Any:
        made = self.watcher.current
        assert made is not None
        self.blocks.append(block)
        try:
            with _as_operators(block, args):
                result = original(block, *args)
        finally:
            self.blocks.pop()
        if isinstance(block, gluon.SymbolBlock):
            made.learner.opaque = True
        made.weights |= self._own_weights(block)
        return result

    def _own_weights(self, block: gluon.Block) -> dict[Weight, gluon.Parameter]:
        own = [each for each in block.params.values() if each._differentiable and each.shape]
        embeds = isinstance(block, gluon.nn.Embedding)
        return {weight_of(self.watcher, each, block, each.name, each.shape, embeds): each for each in own}

    def _viewed(self, given: nd.NDArray, /, *_: Any, **__: Any) -> None:
        if self.watcher.current is not None:
            self.watcher.operation(MXNET, "", [given], None)

    def _invoke(self, original: Callable, handle: int, inputs: list, keys: list, values: list, *rest: Any) -> Any:
        result = original(handle, inputs, keys, values, *rest)
        if self.watcher.is_close and inputs and isinstance(result, nd.NDArray):
            name, settings = sys._getframe(1).f_code.co_name.lower(), dict(zip(keys, map(str, values), strict=True))
            with self.watcher.guarded():
                self._operation(name, settings, list(inputs), result)
        return result

    def _operation(self, name: str, settings: dict[str, str], inputs: list, result: nd.NDArray) -> None:
        watcher, made = self.watcher, self.watcher.current
        watcher.operation(MXNET, squash_of(name, settings), inputs, result)
        if made is None:
            return
        if name == "dropout":
            layer = self.blocks[-1] if isinstance(self.blocks[-1], gluon.nn.Dropout) else None
            call = dropout_call(watcher.known.place_of(layer), settings, inputs[0], result)
            block = next((each for each in reversed(self.blocks[1:]) if each.collect_params().keys()), None)
            if block is not None:
                call.neighbours = [weight for part in _blocks(block) for weight in self._own_weights(part)]
            call.unused = result if type(result) is nd.NDArray else None
            watcher.modes.dropout_called("mxnet", made, call, layer)
        elif name in ("batchnorm", "batch_norm"):
            made.norms += norm_calls(watcher.known.place_of(self.blocks[-1]), settings, autograd.is_training())

    def _loss(self, loss: losses.Loss, inputs: list) -> None:
        wants: Any = "scores" if LOSSES[type(loss)] in ("cross_entropy", "binary") else "values"
        if getattr(loss, "_from_logits", False):
            wants = "log_probabilities"
        elif getattr(loss, "_from_sigmoid", False):
            wants = "probabilities"
        prediction, target, *rest = map(array, inputs)
        call = LossCall(places.here(), LOSSES[type(loss)], wants, prediction, target, knee=getattr(loss, "_rho", 1.0))
        self.watcher.loss_called(call._replace(row_weights=rest[0] if rest else None))

    def _backward(self, original: Callable, losses: Any, /, *args: Any, **kwargs: Any) -> None:
        watcher = self.watcher
        if watcher.is_busy:
            return original(losses, *args, **kwargs)
        with backward_pass(watcher, unreduced=watcher.pace.wants_update and arrays_in(losses)[0].size > 1):
            with watcher.within():
                original(losses, *args, **kwargs)
            for made in watcher.pending[-MOST_UNREACHED:]:
                if made.handles is None and made.site.learns and made is watcher.pending[-1]:
                    watcher.reach(made)
                for head, probe in made.handles or ():
                    if probe._fresh_grad:
                        probe._fresh_grad = False
                        head.delta = through(head.squash, head.output.astype(float), array(probe.grad))
                        watcher.reach(made)

    def _loader(self, original: Callable, loader: gluon.data.DataLoader) -> Iterator:
        sampler: Any = getattr(loader._batch_sampler, "_sampler", None)
        source = Source(None, None, None, places.here())
        if type(sampler) in (gluon.data.RandomSampler, gluon.data.SequentialSampler):
            source = Source(len(sampler), len(loader), isinstance(sampler, gluon.data.RandomSampler), source.place)

        def batches(iterator: Iterator) -> Iterator:
            for position, batch in enumerate(iterator):
                self.watcher.batch = Batch(arrays_in(batch), source, position)
                yield batch

        return batches(original(loader))

    def _next(self, original: Callable, iterator: mx.io.NDArrayIter) -> Any:
        rows, size = iterator.num_data, iterator.batch_size
        batches = rows // size if iterator.last_batch_handle == "discard" else -(-rows // size)
        source = Source(rows, batches, bool(iterator.shuffle))
        try:
            batch = original(iterator)
        except StopIteration:
            if self.spent.get(iterator):
                self.watcher.known.spent_sources[source] = places.here()
            self.spent.set(iterator, True)
            raise
        self.spent.set(iterator, False)
        self.watcher.batch = Batch(arrays_in([batch.data, batch.label]), source, max(0, iterator.cursor) // size)
        return batch


def _probe(output: nd.NDArray) -> nd.NDArray:
    zero = nd.zeros(output.shape, output.context, output.dtype)
    zero = zero if type(output) is nd.NDArray else zero.as_np_ndarray()
    zero.attach_grad()
    return zero


def _mapped(change: Callable, value: Any) -> Any:
    return type(value)(_mapped(change, each) for each in value) if type(value) in (list, tuple) else change(value)


def _blocks(block: gluon.Block) -> list[gluon.Block]:
    return [block, *(each for child in block._children.values() for each in _blocks(child))]


@contextmanager
def _as_operators(block: gluon.Block, args: tuple) -> Iterator[None]:
    with ExitStack() as stack:
        if getattr(block, "_active", False) and not isinstance(block, gluon.SymbolBlock):
            if block._cached_op is None:
                block._build_cache(*args)  # it draws the first weights in its own order, and `export` needs it
            for each in _blocks(block):
                stack.callback(setattr, each, "_active", each._active)
                each._active = False
        yield
