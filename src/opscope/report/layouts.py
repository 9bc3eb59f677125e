"""Which columns each view shows to a person. JSON and CSV have them all."""

from collections.abc import Callable, Sequence

from opscope.analysis.result import Result, Row
from opscope.report.grid import Column, column, format_value
from opscope.report.job_layouts import device_sections, rank_sections
from opscope.report.terminal import Section


def sections(result: Result, rows: Sequence[Row]) -> list[Section]:
    """The given rows of a result, laid out for its view."""
    return _LAYOUTS.get(result.view, _by_key)(result, rows)


def share_column(title: str, key: str, whole: float, optional: int = 0) -> Column:
    return Column(
        title, lambda row: format_value("share", row[key] / whole if whole else None), False, optional
    )


def _is_text(key: str, rows: Sequence[Row]) -> bool:
    return any(not isinstance(row.get(key), int | float | None) for row in rows)


def _by_key(result: Result, rows: Sequence[Row]) -> list[Section]:
    """For any view: a column for each key that has a value somewhere."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
    return [Section(columns=[column(key, is_text=_is_text(key, rows)) for key in keys], rows=rows)]


def _sql(result: Result, rows: Sequence[Row]) -> list[Section]:
    """The user chose the columns and their units, so values are shown as they are."""

    def verbatim(key: str) -> Column:
        return Column(key, lambda row: "NULL" if row[key] is None else str(row[key]), _is_text(key, rows))

    return [Section(columns=[verbatim(key) for key in rows[0]], rows=rows)]


def _names(result: Result, rows: Sequence[Row]) -> list[Section]:
    several = len({row["category"] for row in rows}) > 1
    columns = [
        column("name", is_text=True),
        *([column("category", is_text=True, optional=2)] if several else []),
        column("count"),
        column("self_us"),
        share_column("Self %", "self_us", sum(row["self_us"] for row in result.rows)),
        column("total_us"),
        column("mean_us", optional=1),
        column("min_us", optional=6),
        column("p50_us", "p50", optional=4),
        column("p99_us", "p99", optional=3),
        column("max_us", optional=5),
    ]
    return [Section(columns=columns, rows=rows)]


_LAYOUTS: dict[str, Callable[[Result, Sequence[Row]], list[Section]]] = {
    "rank": rank_sections,
    "device": device_sections,
    "name": _names,
    "sql": _sql,
}
