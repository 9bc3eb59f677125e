"""Operators, kernels and spans, each opening into its shapes."""

from collections import defaultdict

from opscope.analysis.run.coverage import coverage_note
from opscope.analysis.views.operators import NameRow, Names, by_name
from opscope.analysis.views.shapes import ShapeRow, by_shape
from opscope.formats.kinds import SpanKind
from opscope.output.html import blocks
from opscope.output.html.blocks import Block, size_of
from opscope.output.html.subject import Scope, Subject
from opscope.output.html.tables import Column, column, filled, left_out, listed, share, table, text
from opscope.output.html.views.layers import GLANCE_ROWS
from opscope.output.html.views.roofline import limit_columns

_ROOM = 350_000  # for the names, and as much again for the shapes
_ROOM_OF_ONE = 8_000
_HOW_TO_GET_SHAPES = "For input shapes, use `opscope run --shapes`, or `record_shapes=True` in torch."


def view(subject: Subject) -> list[Block]:
    options = [(scope.label, [_table(subject, result, scope)]) for scope, result in subject.results(by_name)]
    if not options:
        return [blocks.empty("No operators", subject.result(by_name, subject.scopes[-1]).warnings)]
    has_shapes = any(block["details"] for _, (block,) in options)
    if has_shapes and not options[0][1][0]["details"]:
        options[0][1][0]["notes"].append("Only the whole recording has input shapes.")
    about = "Open one for its input shapes." if has_shapes else _HOW_TO_GET_SHAPES
    return [blocks.card("Operators and spans", *blocks.choice("Scope", options), about=about)]


def glance(subject: Subject) -> list[Block]:
    python = {own[:2] for own in subject.store.dimensions.names if own.kind == SpanKind.PYTHON}
    for scope, result in subject.results(by_name):
        whole = sum(row.self_us for row in result.rows)
        columns = [
            column(NameRow.name),
            column(NameRow.self_us),
            share("Share", NameRow.self_us, whole, bar="forward"),
        ]
        if rows := [row for row in result.rows if (row.category, row.name) not in python][:GLANCE_ROWS]:
            top = table(columns, rows, notes=[f"Over {scope.about}."], calls=_calls(subject, scope, rows))
            return [blocks.card("Slowest operators", top, more="Operators")]
    return []


def _calls(subject: Subject, scope: Scope, rows: list[NameRow]) -> list[int]:
    return subject.calls(scope, "spans", ((row.category, row.name) for row in rows))


def _table(subject: Subject, result: Names, scope: Scope) -> Block:
    rows, shapes, room = result.rows, subject.result(by_shape, scope), _ROOM // len(subject.scopes)
    columns = [
        column(NameRow.name),
        *([column(NameRow.category)] if len({row.category for row in rows}) > 1 else []),
        column(NameRow.count),
        column(NameRow.self_us, hint="Its time outside the spans nested in it"),
        share(
            "Share", NameRow.self_us, sum(row.self_us for row in rows), bar="forward", hint="Of all self time"
        ),
        column(NameRow.total_us),
        column(NameRow.mean_us),
        column(NameRow.min_us),
        column(NameRow.p50_us),
        column(NameRow.p99_us),
        *listed(NameRow),
    ]
    calls = _calls(subject, scope, rows)
    block = table(
        columns, rows, room=room, search="names and shapes", rest=subject.all_rows("name"), calls=calls
    )
    block["details"], missing = _shapes(subject, rows[: len(block["rows"])], shapes.rows, room)
    warnings = [*result.warnings, *(shapes.warnings if shapes.rows else []), coverage_note(subject.store)]
    block["notes"] += [f"Summed over {scope.about}.", *missing, *filter(None, warnings)]
    return block


def _shapes(
    subject: Subject, names: list[NameRow], shapes: list[ShapeRow], room: int
) -> tuple[dict[int, Block], list[str]]:
    """A table for each row that has shapes, and a note on those for which there was no room."""
    of_name = defaultdict(list)
    for row in shapes:
        of_name[row.category, row.name].append(row)
    details, missing = {}, 0
    for index, name in enumerate(names):
        rows = of_name.get((name.category, name.name), [])
        if not any(row.shapes for row in rows):
            continue
        if room < 0:
            missing += len(rows)
            continue
        columns: list[Column[ShapeRow]] = [
            text(ShapeRow.shapes.title, lambda row: row.shapes or "no tensor", "code"),
            column(ShapeRow.count),
            column(ShapeRow.self_us),
            column(ShapeRow.total_us, bar="forward"),
            column(ShapeRow.mean_us),
            *filled(rows, column(ShapeRow.flops), column(ShapeRow.flops_per_s)),
            *limit_columns(rows),
            *listed(ShapeRow),
        ]
        details[index] = table(columns, rows, room=_ROOM_OF_ONE, rest=subject.all_rows("shape"))
        room -= size_of(details[index])
    return details, left_out(missing, "input shape", subject.all_rows("shape"))
