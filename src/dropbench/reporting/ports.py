"""The answer to 'Is it the same network?'."""

from dropbench.reporting.phrases import Answer, sentence
from dropbench.results.tables import Results

AT_INFERENCE = ("same_layers", "same_predictions", "same_outputs", "inference_dropout", "inference_repeat")


def same_network_answer(results: Results) -> Answer:
    checks, question = results.checks, "Is it the same network?"
    if (checks.check == "job").any():
        return Answer(question, "bad", "Unknown: the proof did not run to its end.", [])
    at_inference = checks.check.isin(AT_INFERENCE)
    failed, skipped = (checks[checks.status == status] for status in ("fail", "skipped"))
    layouts = [sentence(each) for each in checks[(checks.check == "same_layers") & (checks.cause_id == "layout")].cause]
    different = failed[failed.check.isin(AT_INFERENCE) & failed.check.str.startswith("same_")]
    if len(different):
        first = different.sort_values("check", key=lambda names: names.map(AT_INFERENCE.index)).cause.iloc[0]
        return Answer(question, "bad", "No.", [sentence(first)])
    if len(wanting := checks[at_inference & checks.status.isin(["fail", "skipped"])]):
        causes = [wanting.sort_values("status", kind="stable").cause.iloc[0], *failed.cause]
        headline = "The layers and weights are, but the models do not act alike."
        if failed.empty:
            headline = "Not proven: no difference was found, but a part could not be checked."
        elif (wanting.check == "same_layers").any():
            headline = "A part could not be checked, and the models do not act alike."
        return Answer(question, "bad", headline, list(map(sentence, dict.fromkeys(causes))))
    outputs = next(checks[checks.check == "same_predictions"].itertuples())
    apart = f"differ by {outputs.relative:.1e} of their size" if outputs.relative else "are identical"
    details = [f"Each layer agrees to float32 rounding. The outputs {apart}.", *layouts]
    if len(failed):
        why = sentence(failed.cause.iloc[0])
        return Answer(question, "bad", "At inference, yes. In training, no.", [why, *details])
    if len(skipped):
        headline = "At inference, yes. In training, that is not proven."
        why = sentence(skipped.cause.iloc[0])
        return Answer(question, "open" if results.ok else "bad", headline, [why, *details])
    return Answer(question, "good", "Yes, in the layout below." if layouts else "Yes.", details)
