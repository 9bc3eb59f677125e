"""Notes which lines of the user's loop use the results of which others.

From that the reader tells code that makes the model's input from code that only runs near it.
"""

import sys
import types

from opscope import _native
from opscope.formats.capture import Feature
from opscope.formats.kinds import Origin
from opscope.recording.probes.checkups import CheckupProbe
from opscope.recording.probes.python.line_uses import LONGEST_CODE, owner_of, uses
from opscope.recording.writer import notes

_MOST_FUNCTIONS = 32


class DataflowProbe(CheckupProbe):
    subject = "which lines feed the model"
    needs = Feature.STEPS

    def check(self) -> None:
        if self.steps == 1:
            self._noted: set[types.CodeType] = set()
        frame = sys._getframe().f_back
        while frame and len(self._noted) < _MOST_FUNCTIONS:
            if frame.f_code not in self._noted and _native.origin_of(frame.f_code.co_filename) == Origin.USER:
                self._noted.add(frame.f_code)
                _note(frame)
            frame = frame.f_back


def _note(frame: types.FrameType) -> None:
    code = frame.f_code
    if len(code.co_code) <= LONGEST_CODE:
        found = uses(code, owner_of(code, _native.frame_variables(frame)))
        notes.note("dataflow", file=code.co_filename, line=code.co_firstlineno, at=frame.f_lineno, uses=found)
