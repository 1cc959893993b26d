"""Keras models that are unlike a plain chain. Import this only in a process that hosts Keras."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from models.in_keras import randomized


def around(function, shape=(6,), dtype="float32"):
    given = keras.Input(shape, dtype=dtype)
    return randomized(keras.Model(given, function(given)))


def called(model, shape=(6,)):
    model(np.zeros((1, *shape), "float32"))
    return randomized(model)


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.norm = layers.Dense(8, tf.nn.gelu), layers.BatchNormalization()
        self.drop, self.last = layers.Dropout(0.25), layers.Dense(3)

    def call(self, x):
        return self.last(self.drop(self.norm(self.first(x))))


class Residual(layers.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.activation = layers.Conv2D(2, 3, padding="same"), layers.ReLU()

    def call(self, x):
        return self.activation(x + self.conv(x))


class ByHand(keras.Model):
    """TensorFlow's own functions, in a graph."""

    def __init__(self):
        super().__init__()
        self.block, self.last = Residual(), layers.Dense(3)

    @tf.function
    def call(self, x, training=False):
        x = self.block(tf.pad(x / 0.5, [(0, 0), (1, 0), (1, 1), (0, 0)]))
        x = tf.concat([tf.reduce_mean(x, (1, 2)), tf.reshape(x[:, 1:3, 0], (tf.shape(x)[0], -1))], 1)
        if training:
            x = tf.nn.dropout(x, 0.3)
        return tf.nn.log_softmax(self.last(tf.nn.leaky_relu(x, 0.1)))


class SoftmaxForOneRow(Net):
    def call(self, x):
        scores = super().call(x)
        return ops.softmax(scores) if x.shape[0] == 1 else scores


class Branching(Net):
    def build(self, shape):
        """Or Keras would trace the branch."""

    def call(self, x):
        return super().call(x * 2.0 if float(tf.reduce_max(x)) > 100 else x)


class Scaled(Net):
    def build(self, shape):
        self.gain = self.add_weight((), "ones", name="gain")

    def call(self, x):
        return super().call(x) * self.gain


class Noisy(Net):
    def call(self, x, training=False):
        return super().call(x + tf.random.normal((6,)) if training else x)


class DropoutOff(Net):
    def call(self, x):
        return self.last(self.drop(self.norm(self.first(x), training=False), training=False))


class AlwaysDrops(layers.Dropout):
    def call(self, inputs, training=None):
        return super().call(inputs, training=True)


class Standardized(layers.Conv1D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel - ops.mean(kernel))


def _skip_over_dropout(x):
    hidden = layers.Dense(6)(x)
    return layers.Dropout(0.5)(hidden) - hidden * 0.5


def _twice(layer):
    return lambda x: layer(layers.Dense(6, "tanh")(layer(x)))


def _by_name():
    inputs = {"size": keras.Input((), name="size"), "colour": keras.Input((), dtype="int64", name="colour")}
    joined = layers.Concatenate()([ops.expand_dims(inputs["size"], 1), layers.Embedding(5, 3)(inputs["colour"])])
    return randomized(keras.Model(inputs, {"price": layers.Dense(1)(joined)[:, 0], "kind": layers.Dense(2)(joined)}))


def _channels_first(x):
    x = layers.Conv2D(3, 2, data_format="channels_first")(x)
    x = layers.BatchNormalization(axis=1)(layers.MaxPooling2D(data_format="channels_first")(x))
    return layers.Dense(2)(layers.Flatten("channels_first")(x))


def _augmented(x):
    first = keras.Sequential([layers.Resizing(4, 4), layers.RandomFlip(), layers.RandomRotation(0.1, name="turn")])
    return layers.Conv2D(2, 3)(first(x))


def _partly_frozen():
    model = called(Net())
    model.first.bias.trainable = model.norm.gamma.trainable = model.norm.beta.trainable = False
    model.last.trainable = False
    return model


def _many_obstacles(x):
    x = layers.Conv1DTranspose(3, 2, name="up")(layers.ReLU(threshold=0.1, name="late")(x))
    return layers.Dense(2, "softsign", name="last")(layers.LSTM(4, name="memory")(x))


MODELS = {
    "subclass": lambda: called(Net()),
    "by_hand": lambda: called(ByHand(), (4, 4, 2)),
    "functions_of_tf": lambda: around(lambda x: layers.Dense(3, tf.nn.softmax)(layers.Dense(5, tf.nn.relu)(x))),
    "lambdas": lambda: around(lambda x: layers.Dense(3, lambda y: tf.tanh(y) * 2)(layers.Lambda(lambda y: 1 - y)(x))),
    "dropout_twice": lambda: around(_twice(layers.Dropout(0.3, seed=1))),
    "dense_twice": lambda: around(_twice(layers.Dense(6))),
    "skip_over_dropout": lambda: around(_skip_over_dropout),
    "bytes": lambda: around(layers.Dense(3), dtype="uint8"),
    "by_name": _by_name,
    "channels_first": lambda: around(_channels_first, (2, 5, 5)),
    "partly_frozen": _partly_frozen,
    "augmented": lambda: around(_augmented, (4, 4, 3)),
    "strided_point": lambda: around(layers.Conv2D(16, 1, strides=2), (60, 60, 8)),
    "softmax_for_one_row": lambda: called(SoftmaxForOneRow()),
    "branching": lambda: called(Branching()),
    "own_weight": lambda: called(Scaled()),
    "own_noise": lambda: called(Noisy()),
    "other_formula": lambda: around(Standardized(2, 3), (5, 2)),
    "norm_twice": lambda: around(_twice(layers.BatchNormalization())),
    "norm_stays_on": lambda: around(lambda x: layers.BatchNormalization()(x, training=True)),
    "bilinear": lambda: around(layers.UpSampling2D(interpolation="bilinear"), (2, 2, 1)),
    "half": lambda: around(layers.Dense(2, dtype="mixed_float16")),
    "masked": lambda: around(lambda x: layers.GlobalAveragePooling1D()(layers.Embedding(4, 2, mask_zero=True)(x))),
    "stopped": lambda: around(lambda x: ops.stop_gradient(layers.Dense(2)(x))),
    "over_rows": lambda: around(lambda x: x - ops.mean(x, 0, keepdims=True)),
    "many": lambda: around(_many_obstacles, (5, 2)),
    "overridden": lambda: around(lambda x: keras.Sequential([layers.Dropout(0.5)])(x, training=False)),
    "dropout_off": lambda: called(DropoutOff()),
    "dropout_on": lambda: around(AlwaysDrops(0.5, name="always")),
    "penalized": lambda: around(layers.Dense(2, kernel_constraint="max_norm", activity_regularizer="l2")),
}


def built(name):
    return MODELS[name]()
