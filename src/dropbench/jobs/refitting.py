"""The job that trains a sweep's choice on all rows."""

from dropbench.execution.job import Host, Job
from dropbench.frozen import Frozen
from dropbench.jobs.training import Train
from dropbench.judge.findings import Check
from dropbench.network import Array
from dropbench.study.fitted import Calibration, Fitted


class Refitted(Frozen):
    fitted: Fitted
    encoding: Array  # the bytes of its JSON: stored text is scrubbed of paths, and a category must stay as it is
    calibration: Calibration | None  # if this model's dropout gives the uncertainty
    checks: list[Check]


class Refit(Job[Refitted]):
    train: Train
    encoding: Array
    calibration: Calibration | None

    def run(self, host: Host) -> Refitted:
        trained = self.train.run(host)
        fitted = Fitted.of_stack(trained.model_dump(), 0)
        checks = [check.replace(subject="kept") for check in trained.checks]
        return Refitted(fitted=fitted, encoding=self.encoding, calibration=self.calibration, checks=checks)
