#!/usr/bin/env python3
"""Measures whether a small statement costs more when something that it does not touch is large.

Each check compares a base case with a grown one, on servers of their own. The program fails if a
ratio is over its limit.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from report import markdown
from servers import Server, cluster, standalone
from steps import BINLOG, Freshet, seconds

RUNS = 41
PROBE_PAUSE_SECONDS = 0.01
MEASURED_COMMITS = 1000
LABELS_PER_TRANSACTION = 500

INSERT = "INSERT INTO t (p, k, v0) VALUES (1, 1, 1)"
CONSUME = "INSERT INTO copy SELECT * FROM s"
MANY_PARTITIONS = "partitions_max = 100000"


@dataclass(frozen=True)
class Growth:
    title: str
    base: float
    grown: float
    unit: str = "ms"
    ratio_max: float = 3

    def row(self) -> list[str]:
        places = 2 if self.unit == "ms" else 0
        figures = (f"{figure:,.{places}f} {self.unit}" for figure in (self.base, self.grown))
        return [self.title, *figures, f"{self.grown / self.base:.2f}", f"{self.ratio_max:.3g}"]


def run(session: Freshet, *statements: str) -> None:
    for statement in statements:
        session.sql(statement)


def partitioned(server: Server, count: int, buckets: int = 1, values: int = 1) -> Freshet:
    """Creates a table t (p, k, v0, ...) with a stream s, and a table for its copy."""
    columns = f"(p INT, k INT, {', '.join(f'v{number} INT' for number in range(values))})"
    session = Freshet(server)
    session.sql(f"""CREATE TABLE t {columns} UNIQUE KEY (p, k)
        PARTITION BY RANGE (p) (FROM (0) TO ({count}) INTERVAL 1)
        DISTRIBUTED BY HASH (k) BUCKETS {buckets} PROPERTIES ({BINLOG})""")
    run(session, "CREATE STREAM s ON TABLE t", f"CREATE TABLE copy {columns}")
    return session


def best_ms(sessions: list[Freshet], *statements: str, runs: int = RUNS) -> tuple[float, float]:
    """Times two sessions by turns and takes the best of each, so that noise decides nothing."""
    times = [[seconds(partial(run, it, *statements)) for it in sessions] for _ in range(runs)]
    base, grown = (1000 * min(side) for side in zip(*times, strict=True))
    return base, grown


class Checks:
    """Each check's servers run until `servers` is closed."""

    def __init__(self, binary: Path, scale: float) -> None:
        self.binary, self.scale, self.servers = binary, scale, ExitStack()

    def by_name(self) -> dict[str, Callable[[], Growth]]:
        checks = [
            self.partitions_per_insert,
            self.partitions_per_consume,
            self.tablets_per_select,
            self.columns_per_select,
            self.statements_per_transaction,
            self.labels_per_commit,
            self.slow_update,
        ]
        return {check.__name__: check for check in checks}

    def scaled(self, count: int) -> int:
        return max(3, int(count * self.scale))

    def folder(self) -> Path:
        return Path(self.servers.enter_context(tempfile.TemporaryDirectory()))

    def standalone(self, settings: str = "") -> Server:
        return self.servers.enter_context(standalone(self.binary, self.folder(), settings))

    def partitions_per_insert(self) -> Growth:
        many = self.scaled(100_000)
        sessions = [partitioned(self.standalone(MANY_PARTITIONS), count) for count in (3, many)]
        title = f"10 one-row INSERTs in a transaction: 3 partitions, and {many:,}"
        return Growth(title, *best_ms(sessions, "BEGIN", *[INSERT] * 10, "ROLLBACK"))

    def partitions_per_consume(self) -> Growth:
        many = self.scaled(30_000)
        sessions = [partitioned(self.standalone(MANY_PARTITIONS), count) for count in (3, many)]
        title = f"Writing and consuming one row: 3 partitions, and {many:,}"
        return Growth(title, *best_ms(sessions, INSERT, CONSUME))

    def tablets_per_select(self) -> Growth:
        count, buckets = self.scaled(500), 4
        spread = self.servers.enter_context(cluster(self.binary, self.folder()))
        sessions = [partitioned(server, count, buckets) for server in (self.standalone(), spread)]
        for session in sessions:
            session.sql(f"""INSERT INTO t
                SELECT number % {count}, number, 1 FROM numbers("number" = "{20 * count}")""")
        title = f"A SELECT over {count * buckets:,} small tablets: one process, and 3 + 3"
        return Growth(title, *best_ms(sessions, "SELECT SUM(v0) FROM t", runs=7), ratio_max=10)

    def columns_per_select(self) -> Growth:
        widths = self.scaled(100), self.scaled(1000)
        sessions = [partitioned(self.standalone(), 3, values=width - 2) for width in widths]
        for session in sessions:
            session.sql(INSERT)
        times = best_ms(sessions, "SELECT * FROM t WHERE p = 1 AND k = 1")
        title = f"SELECT * of one row: {widths[0]:,} columns, and {widths[1]:,}"
        # The result itself grows, so the limit only rules out a rising cost for each column.
        return Growth(title, *times, ratio_max=1.2 * widths[1] / widths[0])

    def statements_per_transaction(self) -> Growth:
        many = self.scaled(8000)
        early, late = (partitioned(self.standalone(), 3) for _ in range(2))
        run(early, "BEGIN", INSERT)
        run(late, "BEGIN", *(f"INSERT INTO t VALUES (1, {key}, 1)" for key in range(many)))
        times = best_ms([early, late], "UPDATE t SET v0 = v0 + 1 WHERE p = 1 AND k = 1")
        return Growth(f"An UPDATE in a transaction: after 1 statement, and {many:,}", *times)

    def labels_per_commit(self) -> Growth:
        many = self.scaled(20_000)
        # Frequent snapshots make these labels weigh as millions would with the default setting.
        server = self.standalone("entries_per_snapshot = 100")
        session = partitioned(server, 3)

        def bytes_per_commit() -> float:
            run(session, "FLUSH TABLES", *[INSERT] * 200)
            before = server.bytes_written()
            run(session, *[INSERT] * MEASURED_COMMITS)
            return (server.bytes_written() - before) / MEASURED_COMMITS

        base = bytes_per_commit()
        labels = [f"l{os.urandom(16).hex()}" for _ in range(many)]
        inserts = [f"INSERT INTO t WITH LABEL {label} VALUES (1, 1, 1)" for label in labels]
        for first in range(0, many, LABELS_PER_TRANSACTION):
            run(session, "BEGIN", *inserts[first : first + LABELS_PER_TRANSACTION], "COMMIT")
        title = f"What a commit writes: with no labels kept, and {many:,}"
        return Growth(title, base, bytes_per_commit(), "bytes", ratio_max=4)

    def slow_update(self) -> Growth:
        server, done = self.standalone(), threading.Event()
        session, hot = Freshet(server), "INSERT INTO t VALUES (1, 'a')"
        run(session, "CREATE TABLE t (k BIGINT, v STRING) UNIQUE KEY (k)", "CREATE TABLE u LIKE t")
        session.sql(hot)
        slow = f'SELECT MAX(MD5(number)) FROM numbers("number" = "{self.scaled(10_000_000)}")'

        def longest_ms(statement: str, pause_seconds: float) -> float:
            work = partial(Freshet(server).sql, statement)
            longest = seconds(work)
            while not done.is_set():
                time.sleep(pause_seconds)
                longest = max(longest, seconds(work))
            return 1000 * longest

        with ThreadPoolExecutor() as pool:
            rival = pool.submit(longest_ms, hot, 0)
            probes = [
                pool.submit(longest_ms, f"INSERT INTO {table} VALUES (2, 'b')", PROBE_PAUSE_SECONDS)
                for table in ("u", "t")
            ]
            try:
                update = partial(session.sql, f"UPDATE t SET v = ({slow}) WHERE k = 1")
                update_ms = 1000 * seconds(update)
            finally:
                done.set()
            rival.result()
            apart, beside = (probe.result() for probe in probes)
        title = "The longest INSERT beside a slow UPDATE of a hot key: another table, and the same"
        # A wait that is a small part of the UPDATE's time is noise, and not a wait for the UPDATE.
        return Growth(title, apart, beside, ratio_max=max(4, update_ms / 8 / apart))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of freshet")
    parser.add_argument("--only", nargs="+", metavar="CHECK")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the large sizes")
    options = parser.parse_args()

    checks, results = Checks(options.binary, options.scale), []
    by_name = checks.by_name()
    if not set(options.only or ()) <= set(by_name):
        parser.error(f"the checks are {list(by_name)}")
    for name in options.only or by_name:
        with checks.servers:
            results.append(by_name[name]())
    print(markdown([["Work", "Base", "Grown", "Ratio", "Limit"], *(it.row() for it in results)]))
    holds = all(it.grown < it.ratio_max * it.base for it in results)
    sys.exit(0 if holds else "a ratio is over its limit")


if __name__ == "__main__":
    main()
