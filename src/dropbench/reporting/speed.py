"""The answer to 'Which framework is fastest?'."""

from dropbench.reporting.phrases import Answer, listed, seconds
from dropbench.results.tables import Results


def speed_answer(results: Results) -> Answer:
    question, details, leads = "Which framework is fastest?", [], []
    winners: dict[str, list[str]] = {}
    if results.timings.empty:
        return Answer(question, "open", "Not timed.", [])
    several = results.timings.duplicated(["experiment", "framework"]).any()
    for (experiment, variant), timed in results.timings.groupby(["experiment", "variant"], sort=False):
        name = f"{experiment} {variant}" if several else experiment
        failed = timed.parity.isin(["fail", "skipped"])
        ranked = list(timed[~failed].sort_values("step_seconds").itertuples())
        text = "nothing to rank"
        if ranked:
            first, *rest = ranked
            text = f"{first.framework} takes {seconds(first.step_seconds)} a step"
            text += "".join(f", {each.framework} {each.step_seconds / first.step_seconds:.2f}× that" for each in rest)
            # The ratios are paired round by round, against the fastest of all that were timed.
            if rest and all(each.ratio_low > first.ratio_high for each in rest):
                winners.setdefault(first.framework, []).append(name)
                leads.append(rest[0].step_seconds / first.step_seconds)
            elif rest:
                text += "; too close to call"
        left_out = f" ({listed(timed.framework[failed])} failed parity, and is not ranked)" if failed.any() else ""
        details.append(f"{name}: {text}{left_out}.")
    details.append("One model on one thread in dropbench's fast loop. Plain loops may rank otherwise.")
    if not winners:
        alone = results.timings.framework.nunique() == 1
        return Answer(question, "plain", "Only one framework was timed." if alone else "No clear winner.", details)
    wins = "; ".join(f"{framework} on {listed(names)}" for framework, names in winners.items())
    lead = " to ".join(dict.fromkeys(f"{each - 1:.0%}" for each in (min(leads), max(leads))))
    return Answer(question, "plain", f"{wins}. The next takes {lead} longer.", details)
