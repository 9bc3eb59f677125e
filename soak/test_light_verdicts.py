"""Light steps tell the same story as detailed ones. Two runs are compared, so this needs a quiet machine.

Two detailed runs of one program differ by several points too, since the machine's speed drifts. So the runs
of a pair follow each other, and a program whose first pairs leave a doubt is judged on many.
"""

import re
import statistics
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, SHARED, cli, python

import opscope

PROGRAMS = ROOT / "tests/analysis/verdict/findings/programs"
WORKLOADS = {
    path.name: path
    for name in ("input_bound", "leak", "tiny_ops", "slow_layer", "healthy")
    if (path := SHARED / f"workloads/{name}.py").exists()
}
CASES = WORKLOADS | {
    case: f"{module}:{case}"
    for module in ("healthy", "leaks", "slow", "waste")
    for case in re.findall(r"^def case_(\w+)", (PROGRAMS / f"{module}.py").read_text(), re.MULTILINE)
}
# Each runs for as many seconds as its argument says.
LONG_PROGRAMS = sorted(Path(__file__).with_name("long_programs").glob("*.py"))
AFTER_THE_DETAILED_START = """
import runpy, sys, torch
scratch = torch.ones(1)
for _ in range(500_000):
    scratch.view(1).detach().neg_()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
MOST_APART, DOUBTFUL = 0.05, 0.04


def record_pairs(folder, count, sources):
    python(PROGRAMS / "record.py", folder, ",".join(["all,auto"] * count), "--fork", *sources, timeout=3000)
    return [(folder / str(2 * number), folder / str(2 * number + 1)) for number in range(count)]


@pytest.fixture(scope="module")
def first_pairs(tmp_path_factory):
    return record_pairs(tmp_path_factory.mktemp("first"), 3, CASES.values())


@pytest.mark.parametrize("case", CASES)
def test_a_short_program_with_windows_of_detail(first_pairs, tmp_path, case):
    def explained(folders):
        return [[opscope.load(folder / case).explain() for folder in pair] for pair in folders]

    check(explained(first_pairs), lambda: explained(record_pairs(tmp_path, 12, [CASES[case]])))


@pytest.mark.parametrize("program", LONG_PROGRAMS, ids=lambda path: path.stem)
def test_a_long_program_under_the_defaults(tmp_path, program):
    """It has few windows of detail, and hardly a sample falls in one."""
    (start := tmp_path / "start.py").write_text(AFTER_THE_DETAILED_START)

    def explained(*arguments):
        cli("run", "--quiet", "--overwrite", "-o", tmp_path / "out", *arguments)
        return opscope.load(tmp_path / "out").explain()

    def pair():
        return explained("--detail", "all", program, 5), explained(start, program, 12)

    check([pair()], lambda: [pair() for _ in range(4)])


def check(pairs, more_pairs):
    """Each pair has the verdict on a detailed run, and that on a light one."""
    detailed, light = usual_findings(pairs)
    if light != detailed or max(map(abs, differences(pairs).values()), default=0) > DOUBTFUL:
        pairs = pairs + more_pairs()
        detailed, light = usual_findings(pairs)
    assert light == detailed
    apart = differences(pairs)
    assert apart == pytest.approx(dict.fromkeys(apart, 0), abs=MOST_APART)


def usual_findings(pairs):
    """For each side, those that most of its runs have."""
    for verdicts in zip(*pairs, strict=True):
        found = Counter(finding for verdict in verdicts for finding in findings_of(verdict))
        yield {finding for finding, count in found.items() if 2 * count > len(pairs)}


def findings_of(verdict):
    return {
        (own["kind"], *map(own["where"].get, ("function", "layer", "holder"))) for own in verdict.findings
    }


def differences(pairs):
    """For each cause, the median of its light share less its detailed one."""
    shares = [[shares_of(verdict) for verdict in pair] for pair in pairs]
    causes = {cause for pair in shares for own in pair for cause in own}
    return {
        cause: statistics.median(light[cause] - full[cause] for full, light in shares) for cause in causes
    }


def shares_of(verdict):
    return sum((Counter({row["cause"]: row["share"]}) for row in verdict.budget), Counter())
