"""The experiments as a Keras user would write them. The fast path is `steps_per_execution`."""

from collections.abc import Callable

import keras
from common import Setting, accuracy, main


def train(setting: Setting, split: tuple, fast: bool, epoch_ended: Callable[[], None]) -> float:
    x, y, x_test, y_test = split
    model = keras.Sequential([keras.Input(setting.widths[:1])])
    for place, (units, rate) in enumerate(zip(setting.widths[1:], setting.rates, strict=True), start=1):
        if rate:
            model.add(keras.layers.Dropout(rate))
        model.add(keras.layers.Dense(units, "relu" if place < len(setting.rates) else None))
    adam = setting.optimizer == "adam"
    loss = keras.losses.SparseCategoricalCrossentropy if setting.widths[-1] > 1 else keras.losses.BinaryCrossentropy
    model.compile(
        keras.optimizers.Adam(setting.learning_rate)
        if adam
        else keras.optimizers.SGD(setting.learning_rate, setting.momentum),
        loss(from_logits=True),
        steps_per_execution=-(-len(x) // setting.batch_size) if fast else 1,
    )
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: epoch_ended())
    model.fit(x, y, setting.batch_size, setting.epochs, verbose=0, shuffle=setting.shuffle, callbacks=[clock])
    return accuracy(model(x_test).numpy(), y_test)


if __name__ == "__main__":
    main(train)
