"""Any trace in Chrome's format, whose writer is unknown."""

from opscope.importers.dialect import Dialect
from opscope.importers.events import Events
from opscope.importers.timeline import Timeline
from opscope.kinds import SpanKind
from opscope.tables.dimensions import Process
from opscope.tables.part import Part


def _convert(events: Events, process: Process) -> Part:
    return Timeline(events, process, lambda *_: SpanKind.OTHER).part()


DIALECT = Dialect("chrome", lambda _: True, _convert)
