#!/usr/bin/env python3
"""Times statements that touch a few rows of a large table, on Freshet and PostgreSQL.

Only Freshet's table records its changes. The systems must give the same answers, and end with the
same table. Each figure is a median.

  select    one row by its key
  index     about 10 rows by an indexed column
  update    one row by its key
  transfer  two such updates in a transaction
  join      100 keys of a small table, joined to the large one
  merge     100 keys merged into the large table
  delete    the rows of 100 keys, which a subquery gives
"""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from comparison import freshet_systems, option_parser, started
from peers import PostgresSession, postgres_server
from report import FRESHET, POSTGRES, markdown
from steps import BINLOG, Freshet, Rows

REPEATS = 31
KEYS_PER_PICK = 100
ROWS_PER_CUSTOMER = 10
GROWTH = 10

COLUMNS = "id BIGINT, customer BIGINT, status VARCHAR(16), amount DECIMAL(12,2)"
SUMMARY = "SELECT COUNT(*), SUM(id), SUM(amount) FROM orders"
PICKED = "(SELECT id FROM picks WHERE pick = {pick})"
STEPS = {
    "select": ["SELECT status, amount FROM orders WHERE id = {a}"],
    "index": ["SELECT COUNT(*), SUM(amount) FROM orders WHERE customer = {customer}"],
    "update": ["UPDATE orders SET amount = amount + 1 WHERE id = {a}"],
    "transfer": [
        "BEGIN",
        "UPDATE orders SET amount = amount - 5 WHERE id = {a}",
        "UPDATE orders SET amount = amount + 5 WHERE id = {b}",
        "COMMIT",
    ],
    "join": [
        """SELECT COUNT(*), SUM(o.amount)
        FROM picks p JOIN orders o ON o.id = p.id WHERE p.pick = {pick}"""
    ],
    "merge": [
        f"""MERGE INTO orders o USING {PICKED} p ON o.id = p.id
        WHEN MATCHED THEN UPDATE SET amount = o.amount + 2
        WHEN NOT MATCHED THEN INSERT (id, customer, status, amount) VALUES (p.id, 0, 'new', 1)"""
    ],
    "delete": [f"DELETE FROM orders WHERE id IN {PICKED}"],
}

# The milliseconds that each step took, and every value that a statement returned.
Result = tuple[list[float], list[str]]


class Workload:
    """The same seeded statements for every system, on a table of `rows` rows."""

    def __init__(self, rows: int, steps: Iterable[str]) -> None:
        self.rows, self.steps = rows, list(steps)
        self.customers = rows // ROWS_PER_CUSTOMER
        self.orders = f"SELECT number, number * 7919 % {self.customers}, 'paid', number % 1000"

    def on_freshet(self, system: str, binary: Path) -> Result:
        with started(system, binary) as server:
            sql = Freshet(server).sql
            sql(f"CREATE TABLE orders ({COLUMNS}) UNIQUE KEY(id) PROPERTIES ({BINLOG})")
            sql("CREATE TABLE picks (pick INT, id BIGINT) UNIQUE KEY(pick, id)")
            sql(f'INSERT INTO orders {self.orders} FROM numbers("number" = "{self.rows}")')
            return self.run(sql)

    def on_postgres(self) -> Result:
        with postgres_server():
            sql = PostgresSession().sql
            sql(f"""CREATE TABLE orders ({COLUMNS}, PRIMARY KEY (id));
                CREATE TABLE picks (pick INT, id BIGINT, PRIMARY KEY (pick, id));
                INSERT INTO orders {self.orders}
                  FROM generate_series(0::BIGINT, {self.rows - 1}) number""")
            return self.run(sql, "VACUUM ANALYZE", "CHECKPOINT")

    def run(self, sql: Callable[[str], Rows], *upkeep: str) -> Result:
        """Fills `picks` and builds the index, runs the `upkeep` statements, and times the steps."""
        dice = random.Random(1)
        picks = ", ".join(
            f"({pick}, {key})"
            for pick in range(REPEATS)
            for key in dice.sample(range(self.rows), KEYS_PER_PICK)
        )
        sql(f"INSERT INTO picks VALUES {picks}")
        sql("CREATE INDEX by_customer ON orders (customer)")
        for statement in upkeep:
            sql(statement)
        answers = sql(SUMMARY)

        def milliseconds(step: str, pick: int) -> float:
            a, b = dice.randrange(self.rows), dice.randrange(self.rows)
            values = {"a": a, "b": b, "pick": pick, "customer": dice.randrange(self.customers)}
            start = time.perf_counter()
            for statement in STEPS[step]:
                answers.extend(sql(statement.format(**values)))
            return (time.perf_counter() - start) * 1000

        times = [
            statistics.median(milliseconds(step, pick) for pick in range(REPEATS))
            for step in self.steps
        ]
        answers += sql(SUMMARY)
        return times, [str(value) for row in answers for value in row]


def compared(title: str, times: list[float], base_title: str, base: list[float]) -> list[list[str]]:
    """A column of times, and a column of their ratios to `base`."""
    ratios = (f"{ms / base_ms:.2f}" for ms, base_ms in zip(times, base, strict=True))
    return [time_column(title, times), [f"Times {base_title}", *ratios]]


def time_column(title: str, times: list[float]) -> list[str]:
    return [title, *(f"{ms:.2f} ms" for ms in times)]


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument(
        "--growth",
        action="store_true",
        help=f"also measure Freshet alone on {GROWTH} times the rows",
    )
    options = parser.parse_args()

    workload = Workload(options.rows, options.only)
    theirs, expected = workload.on_postgres()
    columns = [["Step", *workload.steps], time_column(POSTGRES, theirs)]
    for system in freshet_systems(options):
        ours, answers = workload.on_freshet(system, options.binary)
        assert answers == expected, f"{system} answers {answers}, not {expected}"
        columns += compared(system, ours, f"{POSTGRES}'s time", theirs)
        if options.growth and system == FRESHET:
            larger = Workload(options.rows * GROWTH, options.only)
            times, _ = larger.on_freshet(system, options.binary)
            title, base_title = f"On {larger.rows:,} rows", f"its time on {workload.rows:,}"
            columns += compared(title, times, base_title, ours)
    print(markdown(zip(*columns, strict=True)))


if __name__ == "__main__":
    main()
