"""The table of orders that the race uses, and seeded CSV files of its rows."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

SQL_TYPES = {
    "id": "BIGINT",
    "customer": "BIGINT",
    "status": "VARCHAR(16)",
    "amount": "DECIMAL(10,2)",
    "note": "VARCHAR(64)",
    "day": "DATE",
}
ARROW_TYPES = [pa.int64(), pa.int64(), pa.string(), pa.decimal128(10, 2), pa.string(), pa.date32()]
SCHEMA = pa.schema(zip(SQL_TYPES, ARROW_TYPES, strict=True))
COLUMNS = ", ".join(f"{name} {kind}" for name, kind in SQL_TYPES.items())
NAMES = ", ".join(SQL_TYPES)

# A summary of a set of rows, by which answers are compared. It reads every column.
SUMMARY = (
    "COUNT(*), SUM(id), SUM(customer), SUM(LENGTH(status)), SUM(amount), SUM(LENGTH(note)), "
    "MAX(day)"
)
SCAN = "SELECT status, COUNT(*), SUM(amount) FROM orders GROUP BY status ORDER BY status"

STATUSES = np.array(["created", "paid", "packed", "shipped", "delivered", "refunded"])
PIECE_ROWS = 5_000_000
BATCHES = 10
FEW_ROWS = 1000


class Files:
    """The files for a table of `rows` rows."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.rows = rows
        self.random = np.random.default_rng(1)
        folder.mkdir(parents=True)
        self.paths = (folder / f"{number}.csv" for number in itertools.count())
        self.base = self.write(np.arange(rows))
        old, new = rows // 125, rows // 500
        # Each batch is 1% of the table: four fifths of its keys exist, and the rest are new.
        self.batches = [
            self.write(np.concatenate([self.keys(old), rows + number * new + np.arange(new)]))
            for number in range(BATCHES)
        ]

    def few(self, count: int) -> list[Path]:
        """New files, each of which changes a few random rows."""
        return [self.write(self.keys(FEW_ROWS)) for _ in range(count)]

    def keys(self, count: int) -> NDArray[np.int64]:
        return np.asarray(self.random.choice(self.rows, count, replace=False))

    def write(self, keys: NDArray[np.int64]) -> Path:
        path = next(self.paths)
        options = csv.WriteOptions(include_header=False, quoting_style="none")
        with csv.CSVWriter(path, SCHEMA, write_options=options) as writer:
            for start in range(0, len(keys), PIECE_ROWS):
                writer.write_table(self.table(keys[start : start + PIECE_ROWS]))
        return path

    def table(self, keys: NDArray[np.int64]) -> pa.Table:
        def drawn(end: int) -> NDArray[np.int64]:
            return np.asarray(self.random.integers(0, end, len(keys)))

        columns = [
            keys,
            drawn(10**6),
            STATUSES[drawn(len(STATUSES))],
            pa.array(drawn(10**6) / 100).cast(pa.decimal128(10, 2)),
            pc.binary_join_element_wise("ref", pa.array(drawn(10**15)).cast(pa.string()), "-"),
            pa.array((20000 + drawn(700)).astype("int32")).cast(pa.date32()),
        ]
        return pa.table(columns, schema=SCHEMA)
