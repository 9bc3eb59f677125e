"""Light steps tell the same story as detailed ones. Two runs are compared, so this needs a quiet machine."""

import re
import statistics
from collections import Counter

import pytest
from support import ROOT, SHARED, python

import opscope

PROGRAMS = ROOT / "tests/analysis/verdict/findings/programs"
MODULES = ("healthy", "leaks", "slow", "waste")
WORKLOADS = [
    path
    for name in ("input_bound", "leak", "tiny_ops", "slow_layer", "healthy")
    if (path := SHARED / f"workloads/{name}.py").exists()
]
CASES = [path.name for path in WORKLOADS] + [
    case
    for module in MODULES
    for case in re.findall(r"^def case_(\w+)", (PROGRAMS / f"{module}.py").read_text(), re.MULTILINE)
]
ROUNDS = 5  # two runs of a program this short differ by some points, whatever their detail


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {"all": [], "auto": []}
    for detail in [*found] * ROUNDS:
        found[detail].append(tmp_path_factory.mktemp(detail))
        python(PROGRAMS / "record.py", found[detail][-1], detail, *WORKLOADS, *MODULES, timeout=1000)
    return found


def story(folders, case):
    """The findings that most of the runs have, and each cause's median share."""
    findings, shares = Counter(), []
    for folder in folders:
        verdict = opscope.load(folder / case).explain()
        findings.update(
            {
                (own["kind"], *map(own["where"].get, ("function", "layer", "holder")))
                for own in verdict.findings
            }
        )
        shares.append(Counter())
        for row in verdict.budget:
            shares[-1][row["cause"]] += row["share"]
    medians = {cause: statistics.median(own[cause] for own in shares) for cause in sum(shares, Counter())}
    return {finding for finding, count in findings.items() if 2 * count > ROUNDS}, Counter(medians)


@pytest.mark.parametrize("case", CASES)
def test_the_same_findings_and_shares(folders, case):
    (expected, true), (findings, shares) = (story(folders[detail], case) for detail in ("all", "auto"))
    assert findings == expected
    assert {cause: shares[cause] for cause in true | shares} == pytest.approx(
        {cause: true[cause] for cause in true | shares}, abs=0.05
    )
