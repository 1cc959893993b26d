"""What was found in one script."""

from typing import Any

from dropbench.judge.findings import Check
from dropbench.scripts.mistakes import MISTAKES
from dropbench.scripts.places import Place


class Findings:
    """Of each check, what held. Of each mistake and each gap in the proof, the first sighting."""

    def __init__(self) -> None:
        self.held: dict[str, Check] = {}
        self.faults: dict[tuple[str, Place], Check] = {}
        self.gaps: dict[tuple[str, str], Check] = {}
        self.notes: dict[str, None] = {}

    def hold(self, check: str, measured: float | None = None, limit: float | None = None, **details: Any) -> None:
        self.add(Check(check=check, status="pass", measured=measured, limit=limit, **details))

    def add(self, check: Check) -> None:
        """Take a check that the judge made."""
        if check.status == "fail":
            self.faults.setdefault((check.check, Place()), check)
        elif check.status == "skipped":
            self.gaps.setdefault((check.check, check.cause), check)
        elif check.check not in self.held or _nearness(check) > _nearness(self.held[check.check]):
            self.held[check.check] = check

    def fault(self, name: str, /, framework: str, place: Place, step: int | None = None, **figures: Any) -> None:
        mistake = MISTAKES[name]
        fix = mistake.fix if isinstance(mistake.fix, str) else mistake.fix[framework]
        texts: dict = {"cause": mistake.cause.format(**figures), "fix": fix.format(**figures), "where": str(place)}
        texts["subject"] = f"mistake {len(self.faults) + 1}"
        found = Check(check=mistake.check, status="fail", step=step, cause_id=name, **texts)
        self.faults.setdefault((name, place), found)

    def gap(self, check: str, cause: str, place: Place | None = None, fix: str = "") -> None:
        texts: dict = {"cause": cause, "fix": fix, "where": str(place or ""), "subject": f"gap {len(self.gaps) + 1}"}
        self.add(Check(check=check, status="skipped", cause_id="not_run", **texts))

    def failure(self, cause: str, place: Place) -> None:
        self.add(Check(check="job", status="fail", cause=cause, where=str(place)))

    def note(self, text: str) -> None:
        self.notes[text] = None

    def has(self, name: str) -> bool:
        return any(found == name for found, _ in self.faults)

    def checks(self) -> list[Check]:
        following = {later for name, _ in self.faults if name in MISTAKES for later in MISTAKES[name].explains}
        faults = [check for (name, _), check in self.faults.items() if name not in following]
        failed = {check.check for check in self.faults.values()}
        gaps = [check for check in self.gaps.values() if check.check not in failed]
        doubted = failed | {check.check for check in gaps}
        return [*faults, *gaps, *(check for check in self.held.values() if check.check not in doubted)]


def _nearness(check: Check) -> float:
    return (check.measured or 0) / (check.limit or 1)
