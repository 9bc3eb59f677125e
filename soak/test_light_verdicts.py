"""Light steps tell the same story as detailed ones. Two runs are compared, so this needs a quiet machine.

Two detailed runs of one program differ by several points too, since the machine's speed drifts. So a program
whose first pairs of runs leave a doubt is judged on many.
"""

import re
import statistics
from collections import Counter
from pathlib import Path
from typing import NamedTuple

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


class Story(NamedTuple):
    findings: set
    shares: Counter


@pytest.fixture(scope="module")
def short_pairs(tmp_path_factory):
    """Each run has a new process, since a program finds its caches warm the second time."""
    found, cases = {case: [] for case in CASES}, list(CASES)
    for rounds in (3, 12):
        for _ in range(rounds if cases else 0):
            folders = {detail: tmp_path_factory.mktemp(detail) for detail in ("all", "auto")}
            for detail, folder in folders.items():
                python(PROGRAMS / "record.py", folder, detail, *map(CASES.get, cases), timeout=1000)
            for case in cases:
                found[case].append([story_of(folder / case) for folder in folders.values()])
        cases = [case for case in cases if is_doubtful(found[case])]
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_short_program_with_windows_of_detail(short_pairs, case):
    check(short_pairs[case])


@pytest.mark.parametrize("program", LONG_PROGRAMS, ids=lambda path: path.stem)
def test_a_long_program_under_the_defaults(tmp_path, program):
    """It has few windows of detail, and hardly a sample falls in one."""
    (start := tmp_path / "start.py").write_text(AFTER_THE_DETAILED_START)

    def told(*arguments):
        cli("run", "--quiet", "--overwrite", "-o", tmp_path / "out", *arguments)
        return story_of(tmp_path / "out")

    def pair():
        return told("--detail", "all", program, 5), told(start, program, 12)

    pairs = [pair()]
    check(pairs + [pair() for _ in range(4 * is_doubtful(pairs))])


def story_of(capture):
    verdict = opscope.load(capture).explain()
    return Story(
        {(own["kind"], *map(own["where"].get, ("function", "layer", "holder"))) for own in verdict.findings},
        sum((Counter({row["cause"]: row["share"]}) for row in verdict.budget), Counter()),
    )


def is_doubtful(pairs):
    detailed, light = usual_findings(pairs)
    return light != detailed or any(abs(apart) > DOUBTFUL for apart in differences(pairs).values())


def check(pairs):
    """Each pair has the story of a detailed run, and that of a light one."""
    detailed, light = usual_findings(pairs)
    assert light == detailed
    apart = differences(pairs)
    assert apart == pytest.approx(dict.fromkeys(apart, 0), abs=MOST_APART)


def usual_findings(pairs):
    """For each side, those that most of its runs have."""
    for stories in zip(*pairs, strict=True):
        found = Counter(finding for story in stories for finding in story.findings)
        yield {finding for finding, count in found.items() if 2 * count > len(pairs)}


def differences(pairs):
    """For each cause, the median of its light share less its detailed one."""
    return {
        cause: statistics.median(light.shares[cause] - detailed.shares[cause] for detailed, light in pairs)
        for cause in {cause for pair in pairs for story in pair for cause in story.shares}
    }
