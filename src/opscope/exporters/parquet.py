"""The SQL table `spans` as a Parquet file."""

from typing import BinaryIO

from opscope.analysis.public_tables import public_query
from opscope.exporters.extract import Extract


def write_parquet(extract: Extract, file: BinaryIO) -> None:
    # DuckDB writes by name, and must not swap the open file for another.
    path = str(file.name).replace("'", "''")
    rows = public_query(extract.store, "spans", f"(SELECT * EXCLUDE (shift) FROM {extract.table('spans')})")
    extract.store.db.execute(
        f"COPY ({rows}) TO '{path}' (FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false)"
    )
