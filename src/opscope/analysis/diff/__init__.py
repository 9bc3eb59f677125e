"""What changed between two runs."""

from opscope.analysis.diff.comparison import VIEWS, Comparison, view_named
from opscope.analysis.diff.gate import Gate
from opscope.analysis.diff.side import Side

__all__ = ["VIEWS", "Comparison", "Gate", "Side", "view_named"]
