from . import BINARY, DATA, LEAK, UNSCALED, VALUES, Case, edited

SGD = '"sgd", {"learning_rate": 0.1, "momentum": 0.9}'
GLUON = f"""{DATA}\
import mxnet as mx
from mxnet import autograd, gluon, nd
mx.random.seed(0)
np.random.seed(0)
net = gluon.nn.HybridSequential()
net.add(gluon.nn.Dense(32, activation="relu"))
net.add(gluon.nn.Dropout(0.3))
net.add(gluon.nn.Dense(3))
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), {SGD})
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(x_train, y_train.astype("float32")), 32, shuffle=True)
for epoch in range(4):
    for x, y in loader:
        with autograd.record():
            loss = criterion(net(x), y)
        loss.backward()
        trainer.step(len(x))
    scores = net(nd.array(x_test))
"""
FIT = 'module.fit(train, num_epoch=4, initializer=mx.init.Xavier(), optimizer_params={"learning_rate": 0.1})'
MODULE = f"""{DATA}\
import mxnet as mx
mx.random.seed(0)
np.random.seed(0)
net = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=32, name="first")
net = mx.sym.Activation(net, act_type="relu")
net = mx.sym.Dropout(net, p=0.3)
net = mx.sym.FullyConnected(net, num_hidden=3, name="last")
net = mx.sym.SoftmaxOutput(net, name="softmax")
train, test = mx.io.NDArrayIter(x_train, y_train, 32, shuffle=True), mx.io.NDArrayIter(x_test, y_test, 32)
module = mx.mod.Module(net)
{FIT}
module.score(test, "acc")
"""
HYBRID = "trainer =", "net.hybridize()\ntrainer ="
NORM = "net.add(gluon.nn.Dropout", "net.add(gluon.nn.BatchNorm())\nnet.add(gluon.nn.Dropout"
ADD = "trainer =", "net.collect_params().setattr('grad_req', 'add')\ntrainer ="
BY_HAND = """\
module.bind(train.provide_data, train.provide_label)
module.init_params(mx.init.Xavier())
module.init_optimizer()
for epoch in range(3):
    train.reset()
    for batch in train:
        module.forward(batch, is_train=True)
        module.backward()
        module.update()"""
CHECKPOINTS = (
    *("num_epoch=4", "test, num_epoch=4, optimizer='adam', epoch_end_callback=mx.callback.do_checkpoint('net')"),
    *("net = mx.sym.Act", "net = mx.sym.BatchNorm(net)\nnet = mx.sym.Act"),
    *("module.score", "mx.model.load_checkpoint('net', 4)\nmodule.score"),
    *('score(test, "acc")', "predict(mx.io.NDArrayIter(x_test, y_test, 7))"),
)


def gluon(*pairs):
    return edited(GLUON, *pairs)


def module(*pairs):
    return edited(MODULE, *pairs)


SOUND = {
    "gluon": Case(GLUON),
    "hybridized": Case(
        gluon(*HYBRID, *NORM, "len(x)", "32", SGD, "'adam', {'wd': 0.01}")
        + "net.export('net')\nnd.load('net-0000.params')\n"
    ),
    "mean": Case(
        gluon("loss.backward()", "    loss = loss.mean()\n        loss.backward()", "len(x)", "1", SGD, "'rmsprop'")
    ),
    "halved": Case(
        gluon(
            *VALUES,
            "Dense(3)",
            "Dense(1)",
            "SoftmaxCrossEntropy",
            "L2",
            SGD,
            "'nag', {'momentum': 0.9, 'clip_gradient': 0.1}",
        )
    ),
    "binary": Case(
        gluon(*BINARY, "Dense(3)", "Dense(1)", "SoftmaxCross", "SigmoidBinaryCross", SGD, "'adagrad', {'wd': 0.01}")
    ),
    "schedule": Case(gluon("0.9}", "0.9, 'wd': 0.01, 'lr_scheduler': mx.lr_scheduler.FactorScheduler(7, 0.5)}")),
    "added up": Case(gluon(*ADD, "len(x))", "len(x))\n        net.collect_params().zero_grad()", SGD, "'adadelta'")),
    "module": Case(MODULE),
    "module by hand": Case(module(FIT, BY_HAND)),
    "module with checkpoints": Case(module(*CHECKPOINTS)),
    "module for values": Case(
        module(
            *VALUES,
            "num_hidden=3,",
            "num_hidden=1,",
            "SoftmaxOutput",
            "LinearRegressionOutput",
            '"acc"',
            '"mse"',
            "0.1}",
            "0.01}, eval_metric='mse'",
        )
    ),
}
UNKNOWN = {
    "layer": Case(
        gluon("net.add(gluon.nn.Dropout", "net.add(gluon.nn.HybridLambda('sin'))\nnet.add(gluon.nn.Dropout"),
        gaps=("layer_outputs",),
    ),
}
MISTAKEN = {
    "scored under record": Case(
        gluon(*HYBRID, "    scores =", "    with autograd.record():\n        scores ="),
        "dropout_on_at_inference",
        "scores =",
    ),
    "not in training mode": Case(gluon("record()", "record(train_mode=False)"), "dropout_off", "loss ="),
    "always": Case(module("p=0.3", "p=0.3, mode='always'"), "dropout_always_on", "Dropout"),
    "keep probability": Case(
        module("import mxnet", "keep = 0.7\nimport mxnet", "p=0.3", "p=keep"), "keep_probability", "Dropout"
    ),
    "softmax twice": Case(gluon("criterion(net(x)", "criterion(nd.softmax(net(x))"), "squashed_twice", "loss ="),
    "softmax twice in a symbol": Case(
        module("Output(net", "Output(mx.sym.softmax(net)"), "squashed_twice", "SoftmaxOutput"
    ),
    "from_logits": Case(gluon("Loss()", "Loss(from_logits=True)"), "not_log_probabilities", "loss ="),
    "divided twice": Case(gluon("net(x), y)", "net(x), y).mean()"), "divided_twice", "trainer.step"),
    "not divided": Case(gluon("len(x)", "1"), "summed_loss", "trainer.step"),
    "not rescaled": Case(
        module('optimizer_params={"learning_rate": 0.1}', "optimizer=mx.optimizer.SGD()"), "summed_loss", "module.fit"
    ),
    "never cleared": Case(gluon(*ADD), "gradients_never_cleared", "trainer.step"),
    "some weights": Case(gluon("Trainer(net.", "Trainer(net[2]."), "weights_not_in_optimizer", "trainer ="),
    "momentum": Case(gluon(*NORM, "Norm()", "Norm(momentum=0.1)"), "batch_norm_momentum_reversed", "BatchNorm"),
    "decay by batch": Case(
        gluon("0.9}", "0.9, 'lr_scheduler': mx.lr_scheduler.FactorScheduler(1, 0.5)}"),
        "schedule_per_batch",
        "trainer =",
    ),
    "no reset": Case(module(FIT, BY_HAND, "    train.reset()\n", ""), "iterator_not_reset", "in train"),
    "leak": Case(module(*LEAK), "rows_leak", "module.score"),
    "unscaled": Case(gluon(*UNSCALED), "scaled_differently", "scores ="),
}
SEEDED = [
    gluon(*HYBRID, *NORM) + "weights = [each.data().asnumpy() for each in net.collect_params().values()]\n",
    MODULE + "weights = [each.asnumpy() for each in module.get_params()[0].values()]\n",
]
