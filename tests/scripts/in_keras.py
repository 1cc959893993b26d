from . import BINARY, DATA, LEAK, UNSCALED, VALUES, Case, edited

MODEL = f"""{DATA}\
import keras
import tensorflow as tf
from keras import layers
keras.utils.set_random_seed(0)
inputs = keras.Input((12,))
hidden = layers.Dense(32, activation="relu")(inputs)
hidden = layers.Dropout(0.3)(hidden)
model = keras.Model(inputs, layers.Dense(3, activation="softmax")(hidden))
optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
"""
FIT = f"""{MODEL}\
model.compile(optimizer, "sparse_categorical_crossentropy")
model.fit(x_train, y_train, batch_size=32, epochs=3, verbose=0)
model.evaluate(x_test, y_test, batch_size=100, verbose=0)
"""
TAPE = f"""{MODEL}\
criterion = keras.losses.SparseCategoricalCrossentropy()

@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = criterion(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))

for epoch in range(3):
    for x, y in tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(200).batch(40):
        step(x, y)
    scores = model(x_test)
"""
OPTIMIZER, LOSS, SOFTMAX = "SGD(0.1, momentum=0.9)", '"sparse_categorical_crossentropy"', '3, activation="softmax"'
CALL = "model(x, training=True)"
NORM = "hidden = layers.Dropout", "hidden = layers.BatchNormalization()(hidden)\nhidden = layers.Dropout"
SUBCLASS = (
    "optimizer = ",
    """\
class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.last = layers.Dense(16, "tanh"), layers.Dense(3, "softmax")
        self.drop = layers.Dropout(0.4)

    def call(self, x, training=False):
        return self.last(self.drop(self.first(x), training=training))

model = Net()
optimizer = """,
)
CALLBACKS = """validation_split=0.2, class_weight={0: 1.0, 1: 2.0, 2: 3.0}, callbacks=[
    keras.callbacks.ModelCheckpoint("best.keras"),
    keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 20),
], verbose=0)
model = keras.models.load_model("best.keras")
model.predict(x_test, verbose=0)
model.evaluate"""
CONVOLUTION = """layers.Conv2D(8, 2, padding="same")(layers.Reshape((2, 6, 1))(inputs))
hidden = layers.Flatten()(layers.MaxPooling2D()(hidden))"""


def fit(*pairs):
    return edited(FIT, *pairs)


def tape(*pairs):
    return edited(TAPE, *pairs)


SOUND = {
    "fit": Case(FIT),
    "tape": Case(TAPE),
    "callbacks": Case(fit("verbose=0)\nmodel.evaluate", CALLBACKS, OPTIMIZER, "Adam()")),
    "eager tape": Case(tape("@tf.function\n", "", *SUBCLASS, OPTIMIZER, "RMSprop()")),
    "by hand": Case(
        tape(
            *VALUES,
            SOFTMAX,
            "1",
            f"criterion(y, {CALL})",
            f"tf.reduce_mean(tf.square(y - {CALL}[:, 0]))",
            OPTIMIZER,
            "Adagrad(0.01)",
        )
    ),
    "regularized": Case(
        fit(
            '"relu"',
            '"relu", kernel_regularizer="l2", kernel_constraint=keras.constraints.MaxNorm(1)',
            OPTIMIZER,
            "Nadam(clipnorm=0.05)",
        )
    ),
    "batch norm and AdamW": Case(
        fit(*NORM, OPTIMIZER, "AdamW(keras.optimizers.schedules.CosineDecay(0.01, 21), global_clipnorm=0.5)")
    ),
    "binary": Case(
        fit(
            *BINARY, SOFTMAX, '1, "sigmoid"', LOSS, '"binary_crossentropy", metrics=["accuracy"], steps_per_execution=2'
        )
    ),
    "frozen": Case(fit('"relu"', '"relu", trainable=False', OPTIMIZER, "Adamax(gradient_accumulation_steps=2)")),
    "float64 rows": Case(tape('size=(300, 12)).astype("float32")', "size=(300, 12))")),
    "logits after softmax": Case(fit(LOSS, "keras.losses.SparseCategoricalCrossentropy(from_logits=True)")),
    "convolution": Case(fit('layers.Dense(32, activation="relu")(inputs)', CONVOLUTION)),
}
UNKNOWN = {
    "layer": Case(fit('"relu"', "tf.sin"), gaps=("layer_outputs",)),
    "loss": Case(fit(*VALUES, SOFTMAX, "1", LOSS, '"log_cosh"'), gaps=("loss",)),
}
MISTAKEN = {
    "function unseeded": Case(
        fit(
            *SUBCLASS,
            *("layers.Dropout(0.4)", "lambda x, training: tf.nn.dropout(x, 0.4) if training else x"),
            *("keras.utils.set_random_seed", "np.random.seed"),
        ),
        "seed_misses_masks",
        "np.random.seed",
    ),
    "forced on": Case(fit(*SUBCLASS, "training=training", "training=True"), "dropout_always_on", "Dropout(0.4)"),
    "scored in training mode": Case(
        tape("model(x_test)", "model(x_test, training=True)"), "dropout_on_at_inference", "scores ="
    ),
    "no training flag": Case(tape(", training=True", ""), "dropout_off", "loss ="),
    "held off": Case(fit(*SUBCLASS, "training=training", "training=False"), "dropout_held_off", "Dropout(0.4)"),
    "not connected": Case(
        fit("hidden = layers.Dropout", "dropped = layers.Dropout"), "dropout_never_called", "Dropout"
    ),
    "only TensorFlow is seeded": Case(
        fit("keras.utils.set_random_seed", "tf.random.set_seed"), "seed_misses_masks", "set_seed"
    ),
    "raw scores": Case(fit(SOFTMAX, "3"), "scores_for_probabilities", "compile"),
    "one unit": Case(fit(*BINARY, "Dense(3,", "Dense(1,", LOSS, '"mse"'), "softmax_over_one_unit", "compile"),
    "softmax twice": Case(
        tape(f"criterion(y, {CALL})", f"tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, {CALL}))"),
        "squashed_twice",
        "loss =",
    ),
    "swapped": Case(
        tape("SparseCategorical", "Categorical", f"y, {CALL}", f"{CALL}, tf.one_hot(y, 3)"),
        "loss_arguments_swapped",
        "loss =",
    ),
    "not reduced": Case(
        tape("SparseCategoricalCrossentropy()", "sparse_categorical_crossentropy", "0.1,", "0.001,"),
        "summed_loss",
        "tape.gradient",
    ),
    "some weights": Case(
        tape("model.trainable_variables", "model.trainable_variables[2:]"), "weights_not_in_optimizer", "optimizer ="
    ),
    "one step an epoch": Case(fit("epochs=3", "epochs=3, steps_per_epoch=1"), "one_batch_per_epoch", "model.fit"),
    "decay by batch": Case(
        fit("SGD(0.1", "SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)"),
        "schedule_per_batch",
        "optimizer =",
    ),
    "momentum": Case(
        fit(*NORM, "Normalization()", "Normalization(momentum=0.1)"), "batch_norm_momentum_reversed", "BatchNorm"
    ),
    "max-norm": Case(
        fit('"relu"', '"relu", kernel_constraint=keras.constraints.MaxNorm(1, axis=1)'),
        "max_norm_other_axis",
        "MaxNorm",
    ),
    "leak": Case(fit(*LEAK), "rows_leak", "evaluate"),
    "unscaled": Case(fit(*UNSCALED), "scaled_differently", "evaluate"),
}
SEEDED = [each + "weights = model.get_weights()\n" for each in (fit(*NORM, "epochs=3", "epochs=8"), TAPE)]
