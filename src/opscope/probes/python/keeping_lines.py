"""Finds, in the user's bytecode, the lines that add to a variable or an attribute."""

import dis
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opscope.probes.python.references import attributes, is_users

_ADDERS = frozenset(
    [
        "append",
        "appendleft",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "put",
        "put_nowait",
        "heappush",
    ]
)
_TAKERS = frozenset(["pop", "popleft", "popitem", "heappop"])
_MOST_CODES = 64


class Line(NamedTuple):
    function: str
    file: str
    line: int


def codes_in(values: Iterable[object]) -> Iterator[types.CodeType]:
    """The user's code among some functions, classes and instances, with all that is defined inside it."""
    for value in values:
        if type(value) is types.FunctionType:
            yield from codes_in([value.__code__])
        elif type(value) is types.CodeType:
            if is_users(value.co_filename):
                yield value
                yield from codes_in(part for part in value.co_consts if type(part) is types.CodeType)
        else:
            kind = value if issubclass(type(value), type) else type(value)
            for base in vars(type)["__mro__"].__get__(kind):
                yield from codes_in(m for m in attributes(base).values() if type(m) is types.FunctionType)


def keeping_lines(name: str, codes: Iterable[types.CodeType]) -> tuple[list[Line], bool]:
    """Lines like `name.append(x)`, `name[key] = x`, `name += x` and `name = f(name)`.

    Also whether each function with such a line takes items out again, as a bounded store's does.
    """
    mentioning = [
        code
        for code in dict.fromkeys(codes)
        if name in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    ]
    lines, trims = [], []
    for code in mentioning[:_MOST_CODES]:
        uses = {line: facts for line, facts in _facts_by_line(code, name).items() if "loads" in facts}
        function = getattr(code, "co_qualname", code.co_name)
        if adding := [line for line, facts in uses.items() if facts & {"adds", "stores"}]:
            lines += [Line(function, code.co_filename, line) for line in adding]
            trims.append(any("takes" in facts for facts in uses.values()))
    return lines, bool(trims) and all(trims)


def _facts_by_line(code: types.CodeType, name: str) -> dict[int, set[str]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    facts: defaultdict[int, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        operation, argument = instruction.opname, instruction.argval
        if operation == "STORE_SUBSCR":
            facts[line].add("adds")
        elif operation == "DELETE_SUBSCR":
            facts[line].add("takes")
        elif operation.startswith(("LOAD_", "STORE_")) and "CONST" not in operation:
            # Python 3.13 joins two instructions, as in STORE_FAST_LOAD_FAST, and pairs their arguments.
            verbs = [word for word in operation.split("_") if word in ("LOAD", "STORE")]
            for verb, word in zip(verbs, argument if type(argument) is tuple else [argument], strict=False):
                if word == name:
                    facts[line].add("loads" if verb == "LOAD" else "stores")
                elif word in _ADDERS | _TAKERS:
                    facts[line].add("adds" if word in _ADDERS else "takes")
    return facts
