"""Every planted fault is caught and named, and no other cause is claimed for it."""

import pytest
from faults import catalogue, examine

from dropbench.judge.findings import UNKNOWN


@pytest.mark.parametrize(("framework", "name"), catalogue())
def test_fault_is_caught_and_named(inside, framework, name):
    cause, failed = inside(framework, examine, framework, name)
    causes = {check["cause"] for check in failed}
    assert any(cause in each for each in causes), causes
    assert {each for each in causes if cause not in each} <= {UNKNOWN.text}, causes
    assert all(check["cause_id"] for check in failed)
    assert not any(each.startswith("several") for each in causes)


def test_the_catalogue_is_large_and_spread():
    frameworks = [framework for framework, _ in catalogue()]
    assert len(frameworks) >= 30
    assert min(map(frameworks.count, ("torch", "keras", "mxnet"))) >= 10
