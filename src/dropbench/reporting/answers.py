"""The report's questions, answered in sentences that are computed from the results."""

from typing import NamedTuple

import pandas as pd

from dropbench.judge.findings import INFERENCE_CHECKS
from dropbench.reporting.effects import effects_answer, is_sweep
from dropbench.reporting.phrases import METRICS, Answer, counted, figures, listed, points, score, seconds, sentence
from dropbench.reporting.ports import same_network_answer
from dropbench.reporting.scripts import recipe_table, script_answers
from dropbench.reporting.speed import speed_answers, speed_table
from dropbench.results.tables import Results, worst_status
from dropbench.study.experiment import Experiment


class Failure(NamedTuple):
    """A cause that stands between the results and the verdict "proven"."""

    owner: str
    status: str  # fail or skipped
    row: int  # of the evidence, in the table of checks
    cause: str
    fix: str
    evidence: str
    others: int  # checks with the same cause

    @property
    def title(self) -> str:
        if self.status == "fail":
            return f"{self.owner} failed.".lstrip()
        return f"Not proven for {self.owner}." if self.owner else "Not proven."


def quick_note(results: Results) -> str:
    if not results.manifest.quick:
        return ""
    if results.manifest.kind == "time":
        return "Quick run: the timed rounds were short, so these times are rough."
    if results.manifest.kind == "verify":
        return "Quick run: the experiments were cut to a twentieth of their epochs."
    return "Quick run: training was cut to a twentieth of its epochs, so these are not the experiments' real scores."


def checked(results: Results) -> pd.DataFrame:
    """The checks, with `owner`: the framework that ran an experiment, or else the user's model or script."""
    checks = results.checks
    by_framework = bool(results.manifest.experiments) | (checks.experiment == "")
    return checks.assign(owner=checks.framework.where(by_framework, checks.experiment), wanting=results.wanting)


def verdict_line(results: Results) -> str:
    """The verdict as the terminal, the page and the summary all put it."""
    checks = results.checks
    if results.verdict == "failed":
        return f"FAILED: {(checks.status == 'fail').sum():,} of {counted(len(checks), 'check')}."
    if results.verdict == "not proven":
        return f"NOT PROVEN: {len(results.unproven):,} of {counted(len(checks), 'check')} gave no proof."
    if checks.empty:
        return "Measured. There was nothing to check."
    if skipped := (checks.status == "skipped").sum():
        return f"Proven: all checks hold but {skipped:,} that may be skipped."
    return "Proven: all checks hold."


def failures(results: Results) -> list[Failure]:
    """One entry for each owner and cause, with the earliest evidence. Failures with a named cause come first."""
    wanting = checked(results)[results.wanting]
    found = []
    for (owner, status, cause), group in wanting.groupby(["owner", "status", "cause"], sort=False):
        first = next(group.sort_values("step", kind="stable").itertuples())
        network = " ".join(dict.fromkeys((first.experiment, first.variant))).strip()
        place = ["" if network == owner and not first.variant else network, first.subject]
        place += ["" if pd.isna(first.step) else f"step {first.step}", first.where, figures(first)]
        evidence = ": ".join(filter(None, (first.check, ", ".join(filter(None, place)))))
        said = sentence(cause), sentence(first.fix), evidence
        found.append(Failure(owner, status, first.Index, *said, len(group) - 1))
    return sorted(found, key=lambda failure: (failure.status != "fail", not failure.fix))


def answers(results: Results) -> list[Answer]:
    kind = results.manifest.kind
    if results.manifest.scripts:
        return script_answers(results)
    if kind == "defaults":
        return []
    if kind in ("port", "compare"):
        return [same_network_answer(results), _inference(results)]
    parity = [_agreement(results), _inference(results)]
    if kind == "verify":
        return parity
    if kind == "time":
        return [*speed_answers(results), *parity]
    effects = effects_answer(results)
    speed = speed_answers(results)
    return [effects, *parity, *speed] if is_sweep(results) else [*parity, effects, *speed]


def has_one_model(experiment: Experiment) -> bool:
    return experiment.repeats == 1 and not experiment.split.folds


def _agreement(results: Results) -> Answer:
    checks, manifest = results.checks, results.manifest
    names, alone = listed(manifest.frameworks), len(manifest.frameworks) == 1
    question = f"Does {names} train the network as specified?" if alone else "Do the frameworks agree?"
    failed, skipped = (checks[checks.status == status] for status in ("fail", "skipped"))
    details = [f"Not checked: {framework}, because {reason}." for framework, reason in manifest.missing.items()]
    for (framework, cause), _ in checks[checks.status == "convention"].groupby(["framework", "cause"]):
        details.append(f"By a declared convention of {framework}, {cause}.")
    if len(skipped):
        where = f"of {listed(skipped.framework)} in {listed(skipped.experiment)}"
        details.append(f"Skipped: {counted(len(skipped), 'check')} {where}.")
    verdicts = results.equivalence.verdict.value_counts()
    if len(verdicts):
        tally = listed(f"{verdict} in {count}" for verdict, count in verdicts.items())
        details.append(f"Test scores, in {counted(verdicts.sum(), 'paired comparison')}: {tally}.")
        single = [name for name in results.equivalence.experiment if has_one_model(manifest.experiments[name])]
        if single:
            details[-1] += f" The {len(single)} on {listed(single)} cannot tell, as each framework trained one model."
    if len(wrong := failed[failed.check != "job"]):
        if len(stopped := failed[failed.check == "job"]):
            details.insert(0, f"Also, {counted(len(stopped), 'job')} of {listed(stopped.framework)} did not finish.")
        return Answer(question, "bad", f"No: {listed(wrong.framework)} failed {counted(len(wrong), 'check')}.", details)
    if len(failed):
        return Answer(question, "bad", f"Unknown: jobs of {listed(failed.framework)} did not finish.", details)
    if len(unproven := results.unproven):
        where = listed(filter(None, unproven.framework)) or "this run"
        headline = f"Not proven: {counted(len(unproven), 'check')} of {where} gave no proof."
        return Answer(question, "bad", headline, details)
    held = int(checks.status.isin(["pass", "convention"]).sum())
    details.insert(0, f"{counted(held, 'check')} hold, to float32 rounding.")
    finding = f"{'it matches' if alone else names + ' match'} the reference at every step checked."
    if (checks.status == "pass").all() and not manifest.missing and "different" not in verdicts:
        return Answer(question, "good", f"Yes: {finding}", details)
    return Answer(question, "open", f"Yes, within limits: {finding}", details)


def _inference(results: Results) -> Answer:
    checks, question = checked(results), "Is dropout off at inference?"
    own = checks[checks.check.isin(INFERENCE_CHECKS)]
    if len(failed := own[own.status == "fail"]):
        shown = (failed.check == "inference_dropout") | failed.cause_id.str.contains("dropout_on_at_inference")
        headline = "No, not in" if shown.any() else "Predictions are not right in"
        return Answer(question, "bad", f"{headline} {listed(failed.owner)}.", [sentence(failed.cause.iloc[0])])
    if len(unproven := own[own.wanting]):
        return Answer(question, "bad", f"Not proven in {listed(unproven.owner)}.", [sentence(unproven.cause.iloc[0])])
    shown = own[(own.check == "inference_dropout") & (own.status == "pass")]
    # A failure may have ended a job before it came to inference.
    stopped = (checks.check == "job") | (checks.wanting & ~checks.owner.isin(own.owner))
    unchecked = checks[stopped & ~checks.owner.isin(shown.owner)]
    if shown.empty:
        return Answer(question, "open", "Not checked." if len(unchecked) else "There is no dropout to check.", [])
    details = ["Dropout layers return their input bit for bit, and predictions repeat exactly."]
    if results.manifest.kind in ("port", "compare"):
        details = ["No dropout layer acts at inference, and predictions repeat exactly."]
    if len(unchecked):
        details.append(f"Not checked in {listed(unchecked.owner)}.")
    return Answer(question, "open" if len(unchecked) else "good", f"Yes, in {listed(shown.owner)}.", details)


def summary_table(results: Results) -> list[list[str]]:
    """The small table of the terminal, the Markdown summary and notebooks. The first row is its header."""
    if results.manifest.scripts:
        return recipe_table(results)
    if results.manifest.kind in ("port", "compare"):
        statuses = results.checks.groupby(["check", "experiment"], sort=False).status.agg(worst_status)
        models, names = results.checks.experiment.unique(), results.checks.check.unique()
        return [["check", *models], *([name, *(statuses.get((name, each), "") for each in models)] for name in names)]
    if results.manifest.kind == "defaults":
        return [["setting", *results.defaults], *results.defaults.reset_index().to_numpy().tolist()]
    if results.manifest.kind == "time":
        return speed_table(results)
    frameworks = list(results.manifest.frameworks)
    if results.manifest.kind == "verify":
        variants = dict.fromkeys(zip(results.summary.experiment, results.summary.variant, strict=True))
        rows = [[*key, *(results.parity.get((*key, name), "skipped") for name in frameworks)] for key in variants]
        return [["experiment", "variant", *frameworks], *rows]
    metrics = {name: data.metric for name, data in results.manifest.data.items()}
    scored = " / ".join(dict.fromkeys(METRICS[metric] for metric in metrics.values()))
    rows = [["experiment", "variant", "framework", scored, "time/model", "parity"]]
    for row in results.summary.itertuples():
        metric = metrics[row.experiment]
        spread = "" if pd.isna(row.test_sd) else " ± " + points(row.test_sd, metric)[1:]
        mean = score(row.test_score, metric, 2) + spread
        rows.append([row.experiment, row.variant, row.framework, mean, seconds(row.train_seconds), row.parity])
    return rows
