"""Which lines of a function use the results of which others, from the names in its bytecode."""

import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from opscope import _native
from opscope.formats.kinds import Origin
from opscope.recording.probes.python.bytecode import instructions

LONGEST_CODE = 20_000  # bytes of instructions: of a function, and of all the methods that it leads to
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass
class _Statement:
    lines: set[int] = field(default_factory=set)  # any of them may be the one that a stack shows
    reads: list[str] = field(default_factory=list)
    writes: set[str] = field(default_factory=set)
    members: set[str] = field(default_factory=set)  # the attributes of `self` among the names


def uses(code: types.CodeType, owner: type | None = None) -> list[tuple[int, list[int]]]:
    """For each line, the lines that set or fill a variable that it reads. `owner` is a method's class."""
    reads: defaultdict[int, set[str]] = defaultdict(set)
    writers: defaultdict[str, set[int]] = defaultdict(set)
    methods = _Methods(owner)
    for statement in _statements(code, is_method=owner is not None):
        read, written = methods.effects(statement.members)
        for line in statement.lines:
            reads[line].update(statement.reads, read)
        for name in statement.writes | written:
            writers[name] |= statement.lines
    return [
        (own, sorted({w for name in names for w in writers[name]} - {own})) for own, names in reads.items()
    ]


def owner_of(code: types.CodeType, variables: dict[str, object]) -> type | None:
    """The class of a running method's object. None for a plain function."""
    kind = type(variables.get(code.co_varnames[0])) if code.co_argcount else type(None)
    return kind if any(_code_of(vars(own).get(code.co_name)) is code for own in kind.__mro__) else None


def _statements(code: types.CodeType, is_method: bool) -> Iterator[_Statement]:
    """A statement ends where a result is stored or dropped."""
    me = code.co_varnames[0] if is_method and code.co_argcount else None
    found, previous = _Statement(), None
    opening = 0  # how many of its first names are one dotted path, as in `self.batch.append(x)`
    for line, operation, _, name in instructions(code):
        if name and me and previous == me and operation in (*_ATTRIBUTES, "STORE_ATTR"):
            found.members.add(name)
        previous = name
        if operation.startswith("STORE_"):
            found.writes = {name} if name else set(found.reads[-2:]) - {me}
        elif name:
            opening += not found.reads or (opening == len(found.reads) and operation in _ATTRIBUTES)
            found.reads.append(name)
            found.lines.add(line)
        # A call whose result is dropped may keep its arguments in its object. All of a method's lines share
        # `self`, so there the attribute counts.
        if operation == "POP_TOP" and opening > 1 and len(found.reads) > 2:
            found.writes = {found.reads[found.reads[0] == me]}
        if found.writes or operation.startswith(("POP_", "RETURN_")):
            found.lines.add(line)
            yield found
            found, opening = _Statement(), 0


class _Methods:
    """Looks into the user's own methods of one class."""

    def __init__(self, owner: type | None) -> None:
        self._classes = owner.__mro__ if owner else ()
        self._known: dict[str, list[_Statement]] = {}
        self._room = LONGEST_CODE

    def effects(self, members: set[str]) -> tuple[set[str], set[str]]:
        """The attributes that those members read and write, with the methods that they call in turn."""
        read, written, waiting = set(members), set[str](), list(members)
        while waiting:
            for statement in self._statements_of(waiting.pop()):
                waiting += statement.members - read
                read |= statement.members
                written |= statement.writes & statement.members
        return read, written

    def _statements_of(self, name: str) -> list[_Statement]:
        if name not in self._known:
            code = _code_of(next((vars(own)[name] for own in self._classes if name in vars(own)), None))
            self._known[name] = []
            if (
                code
                and len(code.co_code) <= self._room
                and _native.origin_of(code.co_filename) == Origin.USER
            ):
                self._room -= len(code.co_code)
                self._known[name] = list(_statements(code, is_method=True))
        return self._known[name]


def _code_of(member: object) -> types.CodeType | None:
    """Of a method or property, under its decorators. Other objects are not touched, as that may run code."""
    function = member.fget if type(member) is property else member
    if type(function) is not types.FunctionType:
        return None
    return _code_of(vars(function).get("__wrapped__")) or function.__code__
