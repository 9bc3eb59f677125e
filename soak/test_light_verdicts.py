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
    """The machine's speed drifts, so the two runs of a pair follow each other."""
    found = [tmp_path_factory.mktemp("round") for _ in range(ROUNDS)]
    for folder in found:
        python(PROGRAMS / "record.py", folder, "both", *WORKLOADS, *MODULES, timeout=1000)
    return found


@pytest.mark.parametrize("case", CASES)
def test_the_same_findings_and_shares(folders, case):
    check_pairs(
        [[opscope.load(own / detail / case).explain() for detail in ("all", "auto")] for own in folders]
    )


def check_pairs(pairs):
    """Each has the verdict on a detailed run, and that on a light one."""
    detailed, light = (usual_findings(verdicts) for verdicts in zip(*pairs, strict=True))
    assert light == detailed
    shares = [[shares_of(verdict) for verdict in pair] for pair in pairs]
    causes = {cause for pair in shares for own in pair for cause in own}
    apart = {
        cause: statistics.median(light[cause] - full[cause] for full, light in shares) for cause in causes
    }
    assert apart == pytest.approx(dict.fromkeys(causes, 0), abs=0.05)


def usual_findings(verdicts):
    places = Counter(
        finding
        for verdict in verdicts
        for finding in {
            (own["kind"], *map(own["where"].get, ("function", "layer", "holder"))) for own in verdict.findings
        }
    )
    return {finding for finding, count in places.items() if 2 * count > len(verdicts)}


def shares_of(verdict):
    return sum((Counter({row["cause"]: row["share"]}) for row in verdict.budget), Counter())
