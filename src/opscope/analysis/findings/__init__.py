"""The verdict on a recording. Each kind of finding is one rule in a module of its own."""

from opscope.analysis.findings.finding import Explanation, Finding, Where
from opscope.analysis.steps import find_steps
from opscope.tables.store import Store

__all__ = ["Explanation", "Finding", "Where", "explain"]


def explain(store: Store) -> Explanation:
    steps = max(map(len, find_steps(store)), default=0)
    return Explanation("not enough data", "Not enough data: no rule applies to this recording.", steps)
