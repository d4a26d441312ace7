#!/usr/bin/env python3
"""Times TRUNCATE and DROP PARTITION on a small and a large table, and reading what they remove.

It fails if a target is missed. Needs the packages in requirements.txt.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from orders import COLUMNS, SUMMARY, Files
from servers import standalone
from steps import BINLOG, Freshet, seconds

SMALL_ROWS = 5000
TRIALS = 5
# The largest ratio of times allowed: the large table to the small one, and the deletes to a scan.
RATIO_MAX = 2

REMOVALS = {
    "TRUNCATE": "TRUNCATE TABLE orders",
    "DROP PARTITION": "ALTER TABLE orders DROP PARTITION whole",
}


def fill(freshet: Freshet, path: Path) -> None:
    freshet.sql("DROP STREAM IF EXISTS changes")
    freshet.sql("DROP TABLE IF EXISTS orders FORCE")
    freshet.sql(f"""CREATE TABLE orders ({COLUMNS}) UNIQUE KEY(id)
        PARTITION BY RANGE(id) (PARTITION whole VALUES LESS THAN MAXVALUE) PROPERTIES ({BINLOG})""")
    freshet.load(path)
    freshet.sql("CREATE STREAM changes ON TABLE orders")
    freshet.sql("FLUSH TABLES")


def removal_ms(freshet: Freshet, path: Path, sql: str) -> float:
    times = []
    for _ in range(TRIALS):
        fill(freshet, path)
        times.append(seconds(partial(freshet.sql, sql)))
    return statistics.median(times) * 1000


def read_ms(freshet: Freshet, source: str) -> float:
    read = partial(freshet.sql, f"SELECT {SUMMARY} FROM {source}")
    return statistics.median(seconds(read) for _ in range(TRIALS)) * 1000


def reads(freshet: Freshet, files: Files) -> bool:
    fill(freshet, files.base)
    rows, scan = freshet.sql(f"SELECT {SUMMARY} FROM orders"), read_ms(freshet, "orders")
    freshet.sql("TRUNCATE TABLE orders")
    assert freshet.delta() == rows, "the deletes are not the rows"
    deletes = read_ms(freshet, "changes")
    freshet.upsert(files.few(1)[0])
    print(f"a scan: {scan:.0f} ms; the deletes of a TRUNCATE: {deletes:.0f} ms")
    print(f"with 1,000 of their keys written again: {read_ms(freshet, 'changes'):.0f} ms")

    fill(freshet, files.base)
    freshet.sql("""INSERT OVERWRITE TABLE orders
        SELECT id, customer + IF(id < 10, 1, 0), status, amount, note, day FROM orders""")
    assert freshet.delta()[0][0] == 20, "the net change is not 10 updates"
    print(f"an overwrite that changed 10 rows: {read_ms(freshet, 'changes'):.0f} ms")
    return deletes <= RATIO_MAX * scan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of freshet")
    parser.add_argument("--rows", type=int, default=5_000_000, help="in the large table")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        standalone(arguments.binary, Path(directory, "server")) as server,
    ):
        small, large = (
            Files(Path(directory, name), rows)
            for name, rows in [("small", SMALL_ROWS), ("large", arguments.rows)]
        )
        freshet, met = Freshet(server), []
        for name, sql in REMOVALS.items():
            few, many = (removal_ms(freshet, files.base, sql) for files in (small, large))
            print(f"{name}: {few:.1f} ms for {small.rows:,} rows, {many:.1f} ms for {large.rows:,}")
            met.append(many <= RATIO_MAX * few)
        met.append(reads(freshet, large))
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
