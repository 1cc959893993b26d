"""The mistakes that one script can show, each with its cause and its fix."""

from typing import NamedTuple


class Mistake(NamedTuple):
    check: str
    cause: str
    fix: str | dict[str, str]  # by framework, where they differ
    explains: tuple[str, ...] = ()  # mistakes that follow from this one, and are not named beside it


SCORE_WITHOUT_TRAINING = {
    "torch": "call model.eval() before scoring",
    "keras": "score with training=False",
    "mxnet": "score outside autograd.record() and train_mode(), or with is_train=False",
}
TRAIN_IN_TRAINING_MODE = {
    "torch": "call model.train() at the start of each epoch",
    "keras": "call the model with training=True, and pass that on to its layers",
    "mxnet": "call the network under autograd.record(), without train_mode=False",
}
FOLLOW_THE_MODE = {
    "torch": "use an nn.Dropout that __init__ makes, or pass training=self.training",
    "keras": "use a Dropout layer, and do not fix its training argument",
    "mxnet": "leave dropout's mode at 'training'",
}
NO_LEARNING = ("no_gradient", "diverged")

MISTAKES = {
    "dropout_on_at_inference": Mistake(
        "inference_dropout",
        "dropout is still on at inference: the model is scored in training mode",
        SCORE_WITHOUT_TRAINING,
        ("batch_norm_at_inference",),
    ),
    "dropout_always_on": Mistake(
        "inference_dropout",
        "dropout is still on at inference: this one ignores the model's mode (scored at {scored})",
        FOLLOW_THE_MODE,
    ),
    "batch_norm_at_inference": Mistake(
        "batch_norm",
        "batch norm is in training mode at inference, and learns from the rows that it scores",
        SCORE_WITHOUT_TRAINING,
    ),
    "dropout_off": Mistake(
        "training_dropout", "dropout is off in training, from the start", TRAIN_IN_TRAINING_MODE, ("batch_norm_off",)
    ),
    "dropout_off_after_evaluation": Mistake(
        "training_dropout",
        "dropout is off in training after the first validation pass: the model stays in inference mode",
        TRAIN_IN_TRAINING_MODE,
        ("batch_norm_off",),
    ),
    "dropout_held_off": Mistake(
        "training_dropout", "dropout is off in training, though the model is in training mode", FOLLOW_THE_MODE
    ),
    "batch_norm_off": Mistake(
        "batch_norm", "batch norm trains in inference mode, so its statistics are not learned", TRAIN_IN_TRAINING_MODE
    ),
    "dropout_never_called": Mistake(
        "training_dropout", "a dropout layer is defined and never called", "call it in the forward pass, or remove it"
    ),
    "dropout_result_unused": Mistake(
        "training_dropout", "dropout is called, but its result is never used", "assign it, as in x = dropout(x)"
    ),
    "keep_probability": Mistake(
        "dropout_rate",
        "the keep probability {name} = {rate:g} is passed as the drop rate, so {rate:.0%} of the values are dropped",
        "pass 1 - {name}",
    ),
    "drops_everything": Mistake(
        "dropout_rate",
        "a dropout rate of 1 drops every value; it may be meant as a keep probability",
        "pass the share to drop",
        NO_LEARNING,
    ),
    "masks_repeat": Mistake(
        "mask_freshness",
        "dropout's masks repeat from one step to another, as the same seed is set again",
        "seed the generator once, before training, and make the dropout layer once",
    ),
    "mask_rate_differs": Mistake(
        "mask_rate", "dropout drops {share:.1%} of the values where its rate is {rate:g}", "use the framework's own"
    ),
    "seed_misses_masks": Mistake(
        "seed",
        "the seed does not fix dropout's masks: {call} does not reach the generator that draws them",
        {
            "torch": "call torch.manual_seed",
            "keras": "call keras.utils.set_random_seed before the model is built",
            "tensorflow": "call keras.utils.set_random_seed",  # for a dropout function, which is no layer
            "mxnet": "call mx.random.seed",
        },
    ),
    "batch_norm_momentum_reversed": Mistake(
        "batch_norm",
        "batch norm's momentum is the other way round: the running statistics keep {momentum:.0%} of their old value",
        {
            "torch": "pass 1 - momentum: PyTorch's momentum weighs the new value",
            "keras": "pass 1 - momentum: Keras' momentum weighs the old value",
            "mxnet": "pass 1 - momentum: MXNet's momentum weighs the old value",
        },
    ),
    "squashed_twice": Mistake(
        "loss",
        "{squash} is applied before a loss that applies {own} again",
        "give the loss raw scores: remove the {squash} before it",
    ),
    "broadcast_targets": Mistake(
        "loss",
        "targets and outputs of shapes (n,) and (n, 1) are broadcast, so each output meets every row's target",
        "give both one shape",
    ),
    "scores_for_probabilities": Mistake(
        "loss",
        "raw scores are given to a loss that wants probabilities",
        {
            "torch": "use BCEWithLogitsLoss, or end the model in a sigmoid",
            "keras": "pass from_logits=True, or end the model in a softmax or a sigmoid",
            "mxnet": "leave from_sigmoid off, or end the model in a sigmoid",
        },
        NO_LEARNING,
    ),
    "not_log_probabilities": Mistake(
        "loss",
        "{given} are given to a loss that wants log-probabilities",
        {
            "torch": "end the model in log_softmax, or give raw scores to CrossEntropyLoss",
            "keras": "apply log_softmax first",
            "mxnet": "give raw scores, and leave from_logits off: in Gluon it means log-probabilities",
        },
        NO_LEARNING,
    ),
    "softmax_over_one_unit": Mistake(
        "loss",
        "a softmax over one unit always gives 1",
        "use a sigmoid with binary cross-entropy, or one unit for each class",
        (*NO_LEARNING, "squashed_twice", "gradients_cleared_early"),
    ),
    "softmax_over_rows": Mistake(
        "loss",
        "the softmax runs over the rows of the batch, not over the classes",
        "take it along the last axis",
        ("not_log_probabilities", "scores_for_probabilities"),
    ),
    "loss_arguments_swapped": Mistake(
        "loss",
        "the loss has its arguments swapped: the model's output is passed as the target",
        {
            "torch": "pass the output first, and then the target",
            "keras": "pass the target first, and then the output",
            "mxnet": "pass the output first, and then the target",
        },
        (*NO_LEARNING, "not_log_probabilities", "broadcast_targets", "squashed_twice"),
    ),
    "divided_twice": Mistake(
        "gradient_scale",
        "the gradient is divided by the batch size twice",
        {
            "torch": "the loss is a mean already: do not divide it again",
            "keras": "the loss is a mean already: do not divide it again",
            "mxnet": "divide once: take the loss's mean and call step(1), or give step(n) the loss of each row",
        },
    ),
    "summed_loss": Mistake(
        "gradient_scale",
        "the gradient is not divided by the batch size: it is the sum over {rows} rows, not their mean",
        {
            "torch": "take the mean of the rows' losses, or divide the learning rate by the batch size",
            "keras": "take the mean of the rows' losses, as with tf.reduce_mean",
            "mxnet": "pass the batch size to trainer.step, or set rescale_grad to 1 / batch size",
        },
        ("diverged",),
    ),
    "gradients_never_cleared": Mistake(
        "cleared_gradients",
        "gradients are never cleared between updates, so each update also applies the earlier ones",
        {
            "torch": "call optimizer.zero_grad() in each step, before backward()",
            "keras": "set the accumulated gradients to zero after each update",
            "mxnet": "call zero_grad() after each update, or leave grad_req at 'write'",
        },
        ("diverged",),
    ),
    "gradients_cleared_early": Mistake(
        "cleared_gradients",
        "gradients are cleared between the backward pass and the update, so nothing is learned",
        "clear the gradients, then run the backward pass, then update",
    ),
    "no_backward": Mistake(
        "cleared_gradients",
        "the optimizer steps with no gradients, as no backward pass reaches the model before it",
        "call backward() before each update, on a loss that is not detached from the model",
        ("dropout_on_at_inference", "batch_norm_at_inference", "rows_leak", "scaled_differently"),
    ),
    "no_update": Mistake(
        "updates", "the script never trains: its optimizer never steps", "call its step() after each backward pass"
    ),
    "gradients_discarded": Mistake(
        "cleared_gradients",
        "only one batch of every {count} reaches the update: the others' gradients are cleared before it",
        "update after each batch, or let the gradients add up (in Gluon, with grad_req='add')",
    ),
    "weights_not_in_optimizer": Mistake(
        "trained_weights",
        "the optimizer never got the weights {names}, so they are never trained",
        {
            "torch": "make the optimizer from model.parameters() once the model is whole, and keep layers in an"
            " nn.ModuleList; to freeze a weight, set requires_grad to False",
            "keras": "apply gradients to all of model.trainable_variables; to freeze a layer, set trainable to False",
            "mxnet": "give the trainer net.collect_params(), and register each block; to freeze one, set grad_req to"
            " 'null'",
        },
        ("no_backward", "gradients_cleared_early"),
    ),
    "no_gradient": Mistake(
        "trained_weights",
        "no gradient reaches the weights {names}, so they are never trained",
        "remove what cuts them off from the loss (detach, stop_gradient or NumPy), or freeze them",
    ),
    "max_norm_other_axis": Mistake(
        "updates",
        "max-norm is taken over the wrong axis: it limits each input's outgoing weights",
        {
            "torch": "limit each unit's incoming weights, which are a row of the matrix",
            "keras": "limit each unit's incoming weights, with axis=0",
            "mxnet": "limit each unit's incoming weights, which are a row of the matrix",
        },
    ),
    "diverged": Mistake(
        "updates", "training diverges: the gradients are no longer finite", "lower the learning rate, or scale the data"
    ),
    "one_batch_per_epoch": Mistake(
        "epochs",
        "each epoch trains on one batch only: {why}",
        "let the loop run over all batches, and update inside it",
        ("rows_leak", "schedule_per_batch"),
    ),
    "iterator_not_reset": Mistake(
        "epochs", "only the first epoch has batches, as the iterator is not reset", "call reset() before each epoch"
    ),
    "schedule_per_batch": Mistake(
        "schedule",
        "the schedule is stepped at each batch in place of each epoch: {effect}",
        {
            "torch": "call scheduler.step() once after each epoch, or give its lengths in batches",
            "keras": "give the schedule's lengths in batches: multiply them by the {batches} batches of an epoch",
            "mxnet": "give the scheduler's lengths in batches: multiply them by the {batches} batches of an epoch",
        },
    ),
    "schedule_per_epoch": Mistake(
        "schedule",
        "a schedule of {length:,} batches is stepped at each epoch in place of each batch",
        "call scheduler.step() after each update",
    ),
    "schedule_never_stepped": Mistake(
        "schedule", "a schedule is made and never stepped, so the learning rate is constant", "call scheduler.step()"
    ),
    "scaled_differently": Mistake(
        "data_scale",
        "inputs are scaled differently for training and scoring: {how}",
        "give the scored rows the same scaling as the training rows",
    ),
    "rows_leak": Mistake(
        "held_out_rows",
        "{seen:,} of the {rows:,} scored rows were also trained on",
        "split the data before training, and score only rows that were held out",
    ),
}
