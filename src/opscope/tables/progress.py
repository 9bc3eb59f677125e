"""DuckDB's own progress bar, which would be drawn among our results."""

import contextlib

import duckdb


def hide_progress_bar(connection: duckdb.DuckDBPyConnection) -> None:
    # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses even to switch it off.
    with contextlib.suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
