"""What is read from bytecode must not depend on the version of Python."""

import functools

import pytest

from opscope.recording.leaks.keeping_lines import keeping_lines
from opscope.recording.probes.python.line_uses import owner_of, uses


def function(*lines):
    names = {}
    exec("def loop(kept, item, source):\n" + "".join(f"    {line}\n" for line in lines), names)
    return names["loop"].__code__


def test_lines_are_linked_by_the_variables_that_they_share():
    code = function(
        "first = source.read()",
        "second = first + item",
        "unrelated = 3",
        "batch = []",
        "batch.append(second)",
        "kept[0] = batch",
        "with source: item(kept, 7)",
    )
    found = {line: lines for line, lines in uses(code) if lines}
    assert found == {3: [2], 6: [3, 5, 7], 7: [5, 6], 8: [7]}


def decorated(method):
    return functools.wraps(method)(lambda self: method(self))


class Trainer:
    def loop(self, item):
        self.log.write(item)
        self.report(item)
        self.buffer.append(item)
        self.refill()
        self.learn()

    def report(self, item):
        self.history.append(item)

    @decorated
    def refill(self):
        self.pool = list(self.source)

    @property
    def batch(self):
        return self.buffer + self.pool

    def learn(self):
        self.model(self.batch)


def test_a_methods_lines_are_linked_by_attributes_and_not_by_self():
    code = Trainer.loop.__code__
    found = uses(code, owner_of(code, {"self": Trainer()}))
    first = code.co_firstlineno
    assert {line - first: [own - first for own in lines] for line, lines in found if lines} == {5: [3, 4]}


def test_a_function_is_no_method_of_its_first_argument():
    assert owner_of(function("pass"), {"kept": Trainer()}) is None


def test_a_number_is_no_variable():
    assert not any(lines for _, lines in uses(function("kept[5] = item", "other = source + 5")))


@pytest.mark.parametrize(
    ("lines", "adding", "is_bounded"),
    [
        (["kept.append(item)"], [2], False),
        (["kept[item] = source"], [2], False),
        (["source = item", "kept = kept + item"], [3], False),
        (["kept.append(item)", "kept = kept[-100:]"], [2, 3], True),
        (["kept.append(item)", "kept = kept[1:]"], [2, 3], True),
        (["kept.append(item)", "kept = kept[::2]"], [2, 3], True),
        (["kept.append(item)", "del kept[:1]"], [2], True),
        (["if len(kept) < 5:", "    kept.append(item)"], [3], True),
        (["source(kept[0], item)"], [], False),
    ],
)
def test_lines_that_keep_items(lines, adding, is_bounded):
    found, bounded = keeping_lines("kept", [function(*lines)])
    assert ([line.line for line in found], bounded) == (adding, is_bounded)
