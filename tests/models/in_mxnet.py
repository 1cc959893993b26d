"""MXNet models, made with its ordinary APIs. These functions run in a process that hosts MXNet."""

import numpy as np
from specs import Choices


def randomize(block, seed, *shapes, gain=1):
    """Weights and statistics that keep the values near a size of 1."""
    import mxnet as mx

    block.initialize(force_reinit=True)
    block(*(mx.nd.zeros((2, *shape)) for shape in shapes))
    random = np.random.default_rng(seed)
    for name, parameter in block.collect_params().items():
        shape = parameter.shape
        if isinstance(parameter, mx.gluon.Constant):
            continue
        if name.endswith(("var", "gamma")):
            values = random.uniform(0.6, 1.4, shape)
        else:
            values = random.normal(0, gain * np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2, shape)
        parameter.set_data(mx.nd.array(values))
    return block


class Recipe:
    """Steps that are drawn one after another, each for the shape that the last one left."""

    def __init__(self, one_of):
        self.one_of, self.blocks = one_of, []

    def own(self, block):
        self.blocks.append(block)
        return lambda F, x: block(x)

    def activation(self, shape):
        from mxnet.gluon import nn

        layers = [nn.Activation(kind) for kind in ("relu", "tanh", "sigmoid", "softrelu")]
        layers += [nn.LeakyReLU(0.1), nn.ELU(0.5), nn.SELU(), nn.Swish(), nn.PReLU(in_channels=shape[0]), nn.PReLU()]
        inline = self.one_of(
            lambda F, x: F.relu(x),
            lambda F, x: F.clip(x, 0, 6),
            lambda F, x: F.hard_sigmoid(x),
            lambda F, x: x * F.clip(x + 3, 0, 6) / 6,
            lambda F, x: F.LeakyReLU(x),
            lambda F, x: (x - 0.5) / 2,
        )
        return self.own(self.one_of(*layers)) if self.one_of(True, True, False) else inline

    def norm(self, shape):
        from mxnet.gluon import nn

        one_of = self.one_of
        options = {"scale": one_of(True, True, False), "momentum": one_of(0.9, 0.99), "epsilon": one_of(1e-5, 1e-3)}
        batch = nn.BatchNorm(use_global_stats=one_of(False, False, True), **options)
        return self.own(one_of(batch, batch, nn.LayerNorm()) if shape[-1] > 2 else batch)

    def dropout(self, shape):
        from mxnet.gluon import nn

        return self.own(nn.Dropout(self.one_of(0.2, 0.5), self.one_of((), (), tuple(range(2, len(shape) + 1)))))

    def weighted(self, shape, keeps_shape=False):
        from mxnet.gluon import nn

        one_of = self.one_of
        units = shape[0] if keeps_shape else one_of(4, 6, 12)
        options = {"use_bias": one_of(True, True, False), "activation": one_of(None, "relu")}
        if len(shape) == 1:
            return self.own(nn.Dense(units, **options))
        kernel, dilation = one_of(1, 3, 3), one_of(1, 1, 2)
        options |= {"dilation": dilation, "padding": dilation * (kernel // 2)}
        options["strides"] = 1 if keeps_shape else one_of(1, 2)
        options["groups"] = one_of(1, 1, int(np.gcd(units, shape[0])))
        return self.own((nn.Conv1D if len(shape) == 2 else nn.Conv2D)(units, kernel, **options))

    def branches(self, shape):
        one, other = self.weighted(shape, keeps_shape=True), self.activation(shape)
        return self.one_of(
            lambda F, x: x + other(F, one(F, x)),
            lambda F, x: other(F, x) * F.sigmoid(one(F, x)),
            lambda F, x: F.concat(one(F, x), other(F, x), dim=1),
            lambda F, x: one(F, other(F, one(F, x))),
        )

    def spatial(self, shape):
        from mxnet.gluon import nn

        one_of = self.one_of
        if min(shape[1:]) < 4:
            return lambda F, x: F.repeat(x, 2, axis=2)
        options = {"pool_size": 3, "strides": one_of(1, 2), "padding": one_of(0, 1)}
        options["ceil_mode"] = not options["padding"] and one_of(True, False)
        largest, average = (nn.MaxPool1D, nn.AvgPool1D) if len(shape) == 2 else (nn.MaxPool2D, nn.AvgPool2D)
        pool = self.own(one_of(largest(**options), average(count_include_pad=one_of(True, False), **options)))
        if len(shape) == 2:
            return one_of(pool, pool, lambda F, x: F.swapaxes(x, 1, 2), lambda F, x: F.slice_axis(x, 2, 1, None))
        return one_of(
            pool,
            pool,
            lambda F, x: F.UpSampling(x, scale=2, sample_type="nearest"),
            lambda F, x: F.pad(x, "constant", (0, 0, 0, 0, 1, 0, 2, 1)),
            lambda F, x: F.slice(x, (None, None, 1, 0), (None, None, None, -1)),
        )

    def flattening(self, shape):
        from mxnet.gluon import nn

        pools = (
            (nn.GlobalAvgPool1D, nn.GlobalMaxPool1D) if len(shape) == 2 else (nn.GlobalAvgPool2D, nn.GlobalMaxPool2D)
        )
        pool, space = self.own(self.one_of(*pools)()), tuple(range(2, len(shape) + 1))
        return self.one_of(
            lambda F, x: F.flatten(x),
            lambda F, x: x.reshape((0, -1)),
            lambda F, x: F.flatten(pool(F, x)),
            lambda F, x: F.mean(x, axis=space),
        )


def random_model(seed):
    """A hybridized block, a plain block or a module, and the shape of a row of each of its inputs."""
    import mxnet as mx
    from mxnet.gluon import nn

    one_of = Choices(seed)
    recipe, steps = Recipe(one_of), []
    shapes = [one_of((10,), (3, 12), (3, 9, 8), (2, 10, 10)), *one_of([], [], [(5,)])]

    def add(step, shape):
        steps.append(step)
        for block in recipe.blocks:
            block.initialize(force_reinit=True)
        return step(mx.nd, mx.nd.zeros((2, *shape))).shape[1:]

    shape = add(recipe.weighted(shapes[0]), shapes[0])
    for _ in range(one_of(3, 5, 8)):
        kinds = [recipe.weighted, recipe.activation, recipe.norm, recipe.dropout, recipe.branches]
        shape = add(one_of(*kinds, *([recipe.spatial] * 2 if len(shape) > 1 else []))(shape), shape)
    if len(shape) > 1:
        add(recipe.flattening(shape), shape)
    head, second_head = nn.Dense(one_of(2, 5)), one_of(None, None, nn.Dense(1))
    final = one_of("identity", "softmax", "log_softmax", "sigmoid")

    def forward(F, x, *others):
        for step in steps:
            x = step(F, x)
        x = F.concat(x, *others, dim=1) if others else x
        scores = getattr(F, final)(head(x))
        return scores if second_head is None else (scores, second_head(x).reshape((-1,)))

    class Plain(nn.Block):
        def forward(self, *inputs):
            return forward(mx.nd, *inputs)

    class Hybrid(nn.HybridBlock):
        def hybrid_forward(self, F, *inputs):
            return forward(F, *inputs)

    model = Plain() if seed % 3 == 0 else Hybrid()
    for block in [*recipe.blocks, head, *([] if second_head is None else [second_head])]:
        model.register_child(block)
    randomize(model, seed, *shapes)
    if seed % 3 < 2:
        model.hybridize(seed % 3 == 1)
        return model, shapes
    names = [f"data{number}" for number in range(len(shapes))]
    result = model(*map(mx.sym.var, names))
    module = mx.mod.Module(mx.sym.Group(list(result)) if isinstance(result, tuple) else result, names, None)
    module.bind([(name, (4, *shape)) for name, shape in zip(names, shapes, strict=True)])
    arrays = {name: each.data() for name, each in model.collect_params().items()}
    module.set_params(arrays, arrays, allow_extra=True)
    return module, shapes


def export_zoo(name, prefix, x):
    """Saves one of Gluon's own networks with random weights and statistics, and gives its outputs for `x`."""
    import mxnet as mx
    from mxnet.gluon.model_zoo import vision

    network = randomize(vision.get_model(name), 0, x.shape[1:], gain=1.3)
    network.hybridize()
    outputs = network(mx.nd.array(x)).asnumpy()
    network.export(prefix)
    return outputs


def _names():
    import mxnet as mx

    return {"mx": mx, "sym": mx.sym, "nd": mx.nd, "nn": mx.gluon.nn, "data": mx.sym.var("data")}


def save_symbol(text, prefix, **shapes):
    """Saves the symbol that `text` builds from `data`, as a module's checkpoint with random weights."""
    import mxnet as mx

    with mx.name.NameManager():
        symbol = eval(text, _names())
    executor = symbol.simple_bind(mx.cpu(), **{name: (2, *shape) for name, shape in shapes.items()})
    random = np.random.default_rng(0)

    def drawn(arrays):
        own = {name: each.shape for name, each in arrays.items() if name not in shapes and "label" not in name}
        lowest = {name: 0.5 if name.endswith("var") else -0.7 for name in own}
        return {name: mx.nd.array(random.uniform(lowest[name], 0.9, shape)) for name, shape in own.items()}

    mx.model.save_checkpoint(prefix, 1, symbol, drawn(executor.arg_dict), drawn(executor.aux_dict))


def predict_checkpoint(prefix, x):
    """As MXNet's own users do."""
    import mxnet as mx

    module = mx.mod.Module.load(prefix, 1, label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    module.forward(mx.io.DataBatch([mx.nd.array(x)]))
    return [each.asnumpy() for each in module.get_outputs()]


def save_block(file, name, weights, x):
    """Saves random parameters for a class in a file, and gives its outputs for `x`."""
    import runpy

    import mxnet as mx

    block = randomize(runpy.run_path(file)[name](), 0, x.shape[1:])
    block.save_parameters(weights)
    return block(mx.nd.array(x)).asnumpy()


def run_port(framework, folder, *inputs):
    """The outputs of a written model.py, with nothing but its framework."""
    import runpy

    model = runpy.run_path(f"{folder}/model.py")["load"]()
    if framework == "torch":
        import torch

        with torch.no_grad():
            found = model(*map(torch.from_numpy, inputs))
    elif framework == "keras":
        found = model(inputs[0] if len(inputs) == 1 else list(inputs))
    else:
        import mxnet as mx

        found = model(*(mx.nd.array(each, dtype=each.dtype) for each in inputs))
    listed = found if isinstance(found, list | tuple) else [found]
    return [each.asnumpy() if framework == "mxnet" else each.numpy() for each in listed]
