#!/usr/bin/env python3
"""Runs the 22 queries of TPC-H on Freshet and DuckDB, and checks that the answers agree.

tpchgen-cli generates the rows. The tables' columns and the queries come from DuckDB's tpch
extension, and the queries are sent unchanged. Freshet holds Unique Key tables, and DuckDB holds
tables in a file. Each time is the best of several runs.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path

import duckdb
import duckdb_extensions
from comparison import freshet_systems, option_parser, started
from report import markdown
from steps import Freshet, Rows, seconds

RUNS = 3
QUERIES = range(1, 23)
KEYS = {
    "region": ["r_regionkey"],
    "nation": ["n_nationkey"],
    "supplier": ["s_suppkey"],
    "customer": ["c_custkey"],
    "part": ["p_partkey"],
    "partsupp": ["ps_partkey", "ps_suppkey"],
    "orders": ["o_orderkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
}


class DuckDB:
    def __init__(self, folder: Path) -> None:
        duckdb_extensions.import_extension("tpch")
        self.connection = duckdb.connect(folder / "tpch.duckdb")
        # At scale 0, the extension creates the tables and leaves them empty.
        self.sql("LOAD tpch; CALL dbgen(sf = 0)")

    def sql(self, sql: str) -> Rows:
        return list(self.connection.execute(sql).fetchall())

    def load(self, files: dict[str, Path]) -> None:
        for table, path in files.items():
            self.sql(f"INSERT INTO {table} FROM '{path}'; CHECKPOINT")

    def query(self, number: int) -> str:
        return str(self.sql(f"SELECT query FROM tpch_queries() WHERE query_nr = {number}")[0][0])

    def freshet_definition(self, table: str) -> str:
        """The statement that creates a table in Freshet, where key columns come first."""
        types = {str(row[0]): str(row[1]) for row in self.sql(f"DESCRIBE {table}")}
        key = KEYS[table]
        names = [*key, *(name for name in types if name not in key)]
        columns = ", ".join(f"{name} {types[name]} NOT NULL" for name in names)
        return f"""CREATE TABLE {table} ({columns.replace("VARCHAR", "VARCHAR(255)")})
            UNIQUE KEY({", ".join(key)}) DISTRIBUTED BY HASH({key[0]}) BUCKETS 4"""


def generate(folder: Path, scale: str) -> dict[str, Path]:
    program = shutil.which("tpchgen-cli", path=Path(sys.executable).parent) or "tpchgen-cli"
    subprocess.run([program, "parquet", "--quiet", "-s", scale, "-o", folder], check=True)
    return {table: folder / f"{table}.parquet" for table in KEYS}


def load(freshet: Freshet, files: dict[str, Path]) -> None:
    """Loads the tables, and waits until the backends have applied every row."""
    for table, path in files.items():
        freshet.stream_load(table, path, {"format": "parquet"})
    for table in files:
        freshet.sql(f"SELECT COUNT(*) FROM {table}")


def is_same(ours: object, theirs: object) -> bool:
    """DuckDB divides in floating point, and Freshet rounds to a DECIMAL of 4 places or more."""
    if isinstance(theirs, float) and isinstance(ours, Decimal | float):
        places = max(4, -int(ours.as_tuple().exponent)) if isinstance(ours, Decimal) else 9
        return abs(float(ours) - theirs) <= 10.0**-places + abs(theirs) * 1e-12
    return ours == theirs


def check(number: int, ours: Rows, theirs: Rows) -> None:
    assert len(ours) == len(theirs), f"Q{number} gives {len(ours)} rows, not {len(theirs)}"
    for own, other in zip(ours, theirs, strict=True):
        agrees = len(own) == len(other) and all(map(is_same, own, other))
        assert agrees, f"Q{number} gives {own}, not {other}"


def best_seconds(sql: Callable[[str], Rows], query: str) -> tuple[float, list[Rows]]:
    """The best time, and the answer of every run."""
    answers: list[Rows] = []
    return min(seconds(lambda: answers.append(sql(query))) for _ in range(RUNS)), answers


def time_column(title: str, load_seconds: float, times: list[float]) -> list[str]:
    figures = [load_seconds, *times, statistics.geometric_mean(times)]
    return [title, *(f"{figure * 1000:,.0f} ms" for figure in figures)]


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--scale", default="1")
    parser.add_argument("--only", nargs="+", type=int, choices=QUERIES, default=QUERIES)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        files, duck = generate(Path(scratch), options.scale), DuckDB(Path(scratch))
        queries = {number: duck.query(number) for number in options.only}
        their_load = seconds(partial(duck.load, files))
        theirs = {number: best_seconds(duck.sql, query) for number, query in queries.items()}
        columns = [
            ["Step", "Load", *(f"Q{number}" for number in queries), "Geometric mean of queries"],
            time_column("DuckDB", their_load, [time for time, _ in theirs.values()]),
        ]
        for system in freshet_systems(options):
            times, speeds = [], []
            with started(system, options.binary) as server:
                freshet = Freshet(server)
                for table in files:
                    freshet.sql(duck.freshet_definition(table))
                our_load = seconds(partial(load, freshet, files))
                for number, (their_time, expected) in theirs.items():
                    time, answers = best_seconds(freshet.sql, queries[number])
                    for answer in answers:
                        check(number, answer, expected[0])
                    times.append(time)
                    speeds.append(their_time / time)
            ratios = [their_load / our_load, *speeds, statistics.geometric_mean(speeds)]
            columns.append(time_column(system, our_load, times))
            columns.append(["Times DuckDB's speed", *(f"{ratio:.2f}" for ratio in ratios)])
    print(markdown(zip(*columns, strict=True)))


if __name__ == "__main__":
    main()
