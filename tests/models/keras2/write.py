"""Writes the files beside it, each with inputs and the outputs that its own library gives for them.

Run it once with `tf_keras`, and once with Keras 2.1.6 on TensorFlow 1.13 and Python 3.7. The tests need neither.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

OLD = tf.__version__.startswith("1.")
if OLD:
    import keras
else:
    import tf_keras as keras

layers, FOLDER, random = keras.layers, Path(__file__).parent, np.random.RandomState(0)


def nested():
    x = keras.Input((4, 3))
    inner = keras.Sequential([layers.Dense(5, input_shape=(5,)), layers.BatchNormalization(), layers.LeakyReLU(0.1)])
    given = keras.Input((5,))
    middle = keras.Model(given, layers.Dense(5, activation="hard_sigmoid")(given))
    hidden = middle(middle(inner(layers.Dense(5)(layers.Flatten()(x)))))
    return keras.Model(x, layers.Dense(3, activation="softmax")(hidden))


def partly_frozen():
    """The second layer's weights are stored first, and have the shapes of the first's."""
    given, x = keras.Input((4,)), keras.Input((4,))
    first = layers.Dense(4, activation="relu", trainable=False, name="first")
    base = keras.Model(given, layers.Dense(4, activation="tanh", name="second")(first(given)))
    return keras.Model(x, layers.Dense(2, name="last")(base(x)))


def images():
    return keras.Sequential(
        [
            layers.Conv2D(2, 3, padding="same", strides=2, activation="relu", input_shape=(8, 8, 1), name="stem/conv"),
            layers.SeparableConv2D(3, 2, depthwise_regularizer=keras.regularizers.l2(0.01)),
            layers.SpatialDropout2D(0.2),
            layers.DepthwiseConv2D(2, use_bias=False),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(2),
        ]
    )


def called_off():
    x = keras.Input((4,))
    base = keras.Sequential([layers.Dense(4), layers.Dropout(0.5, name="off")])
    hidden = layers.BatchNormalization(name="held")(base(x, training=False), training=False)
    return keras.Model(x, layers.Dense(2)(layers.Dropout(0.2, name="on")(hidden)))


def integers():
    """With arithmetic between layers, and two inputs and outputs."""
    pixels, codes = keras.Input((4,), dtype="uint8"), keras.Input((2,), dtype="int32")
    first = layers.Dense(4, tf.nn.relu)(tf.cast(pixels, "float32") / 127.5 - 1.0)
    second = layers.Flatten()(layers.Embedding(9, 2, input_length=2)(codes))
    both = tf.concat([first + second, 1 - second], axis=1)
    return keras.Model([pixels, codes], [layers.Dense(3, tf.nn.softmax)(both), first])


def write(model, *names):
    model.set_weights([random.uniform(-1 if each.ndim > 1 else 0.5, 1, each.shape) for each in model.get_weights()])
    kinds = [(keras.backend.int_shape(each)[1:], each.dtype.name) for each in model.inputs]
    x = [random.uniform(-2 if dtype == "float32" else 0, 8, (3, *shape)).astype(dtype) for shape, dtype in kinds]
    y = model.predict(x)
    y = np.concatenate(y if isinstance(y, list) else [y], 1)
    np.savez(str(FOLDER / (names[0].rpartition(".")[0] + ".npz")), *x, y=y)
    for name in names:
        model.save(str(FOLDER / name))


if OLD:
    write(images(), "2.1-images.h5")
    write(nested(), "2.1-nested.h5")
    # TensorFlow 1 numbers the weights' scopes anew when a model is built a second time.
    write(keras.models.model_from_json(partly_frozen().to_json()), "2.1-partly_frozen.h5")
else:
    write(nested(), "nested.h5", "nested.keras")
    write(partly_frozen(), "partly_frozen.h5")
    write(called_off(), "called_off.h5")
    write(integers(), "integers.h5")
