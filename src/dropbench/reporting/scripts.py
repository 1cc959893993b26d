"""The answers about training scripts."""

from dropbench.reporting.phrases import Answer
from dropbench.results.tables import Results

SCRIPT_CHECKS: dict[str, str] = {}


def script_answers(results: Results) -> list[Answer]:
    return []


def recipe_table(results: Results) -> list[list[str]]:
    return [list(results.recipe), *results.recipe.to_numpy().tolist()]
