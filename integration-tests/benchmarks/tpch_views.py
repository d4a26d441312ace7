#!/usr/bin/env python3
"""Makes each TPC-H query an incremental view, changes every table, and checks the stored rows.

Each round inserts, updates and deletes rows, in Freshet and in DuckDB alike. Every view is then
refreshed from those changes, and must hold the rows that DuckDB gives for its query.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from comparison import freshet_systems, option_parser, started
from report import markdown
from steps import Freshet, Rows, seconds
from tpch import QUERIES, DuckDB, check, generate, load

ROUNDS = 3
# In these, {n} is the round's number. An order is given back under a key that is not in use.
CHANGES = (
    """INSERT INTO orders SELECT o_orderkey + 8, o_custkey, o_orderstatus, o_totalprice,
    o_orderdate, o_orderpriority, o_clerk, o_shippriority, o_comment FROM orders
    WHERE o_orderkey % 3200 = {n}""",
    """INSERT INTO lineitem (l_orderkey, {lines}) SELECT l_orderkey + 8, {lines} FROM lineitem
    WHERE l_orderkey % 3200 = {n}""",
    "DELETE FROM lineitem WHERE l_orderkey % 3200 = 32 + {n}",
    "DELETE FROM orders WHERE o_orderkey % 3200 = 32 + {n}",
    """UPDATE lineitem SET l_quantity = l_quantity + 150, l_discount = 0.06,
    l_receiptdate = l_commitdate WHERE l_orderkey % 3200 = 64 + {n}""",
    "UPDATE orders SET o_custkey = o_custkey + 1 WHERE o_orderkey % 3200 = 96 + {n}",
    "UPDATE customer SET c_nationkey = 7, c_acctbal = c_acctbal + 900 WHERE c_custkey % 500 = {n}",
    "UPDATE supplier SET s_nationkey = 20 - 13 * ({n} % 2) WHERE s_suppkey % 1000 = {n}",
    "UPDATE part SET p_size = 15, p_brand = 'Brand#23' WHERE p_partkey % 1000 = {n}",
    "UPDATE partsupp SET ps_supplycost = 1 WHERE ps_partkey % 1000 = 10 + {n}",
    "DELETE FROM partsupp WHERE ps_partkey % 1000 = 20 + {n}",
)


def in_order(rows: Rows) -> Rows:
    """A view has no order. A quotient differs slightly between the systems, so it is rounded."""
    return sorted(rows, key=lambda row: [spelled(cell) for cell in row])


def spelled(cell: object) -> str:
    return f"{cell:.2f}" if hasattr(cell, "as_integer_ratio") else str(cell)


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--scale", default="0.1")
    parser.add_argument("--only", nargs="+", type=int, choices=QUERIES, default=QUERIES)
    options = parser.parse_args()

    for system in freshet_systems(options):
        with tempfile.TemporaryDirectory() as scratch, started(system, options.binary) as server:
            files, duck = generate(Path(scratch), options.scale), DuckDB(Path(scratch))
            freshet = Freshet(server)
            duck.load(files)
            for table in files:
                freshet.sql(duck.freshet_definition(table))
            load(freshet, files)
            lines = ", ".join(str(row[0]) for row in duck.sql("DESCRIBE lineitem")[1:])
            queries = {number: duck.query(number) for number in options.only}
            builds, refreshes = {}, {number: list[float]() for number in queries}
            for number, query in queries.items():
                create = f"CREATE MATERIALIZED VIEW q{number} AS {query}"
                builds[number] = seconds(partial(freshet.sql, create))
                freshet.sql(f"PAUSE MATERIALIZED VIEW JOB ON q{number}")
            for n in range(1, ROUNDS + 1):
                for change in CHANGES:
                    for sql in (freshet.sql, duck.sql):
                        sql(change.format(n=n, lines=lines))
                for number, query in queries.items():
                    refresh = partial(freshet.sql, f"REFRESH MATERIALIZED VIEW q{number}")
                    refreshes[number].append(seconds(refresh))
                    stored = freshet.sql(f"SELECT * FROM q{number}")
                    check(number, in_order(stored), in_order(duck.sql(query)))
            modes = freshet.sql("""SELECT MvName, IvmFallbackReason FROM tasks("type" = "mv")
                WHERE RefreshMode <> 'INCREMENTAL'""")
            assert len(modes) == len(queries), f"views were rebuilt: {modes}"
        rows = [
            [
                f"Q{n}",
                f"{builds[n] * 1000:,.0f} ms",
                f"{statistics.median(refreshes[n]) * 1000:,.0f} ms",
            ]
            for n in queries
        ]
        print(markdown([[system, "Build", "Refresh"], *rows]))


if __name__ == "__main__":
    main()
