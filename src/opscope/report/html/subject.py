"""What a report is about."""

import os
import shlex
from dataclasses import dataclass

from opscope.report.html import Sources
from opscope.tables.store import Store

_LONGEST_SOURCES = 300


@dataclass(frozen=True)
class Subject:
    store: Store
    sources: Sources

    def command(self, name: str, options: str) -> str:
        """A command line for the same sources, to give what the page leaves out."""
        sources = shlex.join(map(os.fspath, self.sources))
        fits = 0 < len(sources) <= _LONGEST_SOURCES and "`" not in sources
        return f"opscope {name} {sources if fits else 'SOURCE'} {options}"

    def all_rows(self, by: str) -> str:
        return self.command("stats", f"--by {by} --top 0")
