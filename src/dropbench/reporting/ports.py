"""The answer to 'Is it the same network?'."""

from dropbench.reporting.phrases import Answer, sentence
from dropbench.results.tables import Results


def same_network_answer(results: Results) -> Answer:
    checks, question = results.checks, "Is it the same network?"
    same = checks[checks.check.str.startswith("same_")]
    if (same.status == "fail").any():
        return Answer(question, "bad", "No.", [sentence(same.cause[same.status == "fail"].iloc[0])])
    if (checks.check == "job").any():
        return Answer(question, "bad", "Unknown: the proof did not run to its end.", [])
    if (same.status == "skipped").any():
        why = [sentence(same.cause[same.status == "skipped"].iloc[0])]
        return Answer(
            question, "open" if results.ok else "bad", "The layers and weights are, but that is not proven.", why
        )
    outputs = next(same[same.check == "same_predictions"].itertuples())
    apart = f"differ by {outputs.relative:.1e} of their size" if outputs.relative else "are identical"
    details = [f"Outputs and gradients agree to float32 rounding. The outputs {apart}."]
    if not results.ok:
        return Answer(question, "bad", "At inference, yes. In training, no.", details)
    return Answer(question, "good", "Yes.", details)
