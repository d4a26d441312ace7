#!/usr/bin/env python3
"""Measures how soon a job passes a write on, what idle jobs cost, and how a backlog drains.

It fails if a target is missed. Needs PyMySQL.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path

import pymysql
from servers import HOST, Server, cluster, standalone

MEDIAN_MS_MAX = 15
P99_MS_MAX = 50
IDLE_PERCENT_MAX = 2
# The largest ratio allowed between the slowest and the fastest tenth of a drain.
UNEVENNESS_MAX = 1.5

PROBES = 500
PROBE_PAUSE_SECONDS = 0.01
PROBE_TIMEOUT_SECONDS = 60
COMMITS_PER_SECOND = 1000
WRITERS = 16
IDLERS = 100
IDLE_SECONDS = 10
COMMIT_ROWS = 1000
BATCH_ROWS = 10_000

COLUMNS = "(id BIGINT, amount BIGINT) UNIQUE KEY (id)"
BINLOG = """PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",
    "binlog.need_historical_value" = "true")"""
COPY = """INSERT INTO target SELECT id, amount FROM {}
    WHERE __DORIS_STREAM_CHANGE_TYPE_COL__ <> 'UPDATE_BEFORE'"""


class Session:
    def __init__(self, server: Server, database: str | None = None) -> None:
        self.connection = pymysql.connect(
            host=HOST, port=server.query_port, user="root", database=database, autocommit=True
        )
        self.cursor = self.connection.cursor()

    def run(self, sql: str) -> int:
        """Returns the number of rows returned or affected."""
        return self.cursor.execute(sql)

    def number(self, sql: str) -> int:
        self.cursor.execute(sql)
        return int(self.cursor.fetchall()[0][0])


@contextmanager
def pipeline(server: Server, database: str) -> Iterator[Session]:
    session = Session(server)
    session.run(f"CREATE DATABASE {database}")
    session.run(f"USE {database}")
    session.run(f"CREATE TABLE source {COLUMNS} {BINLOG}")
    session.run(f"CREATE TABLE target {COLUMNS}")
    session.run("CREATE STREAM changes ON TABLE source")
    yield session
    session.run(f"DROP DATABASE {database} FORCE")


def write_steadily(server: Server, writer: int, stop: Event) -> None:
    session, interval = Session(server, "latency"), WRITERS / COMMITS_PER_SECOND
    began = time.monotonic() + writer / COMMITS_PER_SECOND
    for number in itertools.count():
        time.sleep(max(0, began + number * interval - time.monotonic()))
        if stop.is_set():
            return
        session.run(f"INSERT INTO source VALUES ({PROBES + number * WRITERS + writer}, 1)")


@contextmanager
def writers(server: Server, count: int) -> Iterator[None]:
    stop = multiprocessing.Event()
    processes = [
        multiprocessing.Process(target=write_steadily, args=(server, writer, stop))
        for writer in range(count)
    ]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        stop.set()
        for process in processes:
            process.join()


def latency(server: Server, title: str, writer_count: int = 0) -> bool:
    """Measures the time from sending an INSERT until polling the job's target finds its row."""
    times_ms = []
    with pipeline(server, "latency") as session:
        session.run(f"CREATE JOB latency ON STREAM changes DO {COPY.format('changes')}")
        with writers(server, writer_count):
            began = time.monotonic()
            for key in range(PROBES):
                time.sleep(PROBE_PAUSE_SECONDS)
                sent = time.monotonic()
                session.run(f"INSERT INTO source VALUES ({key}, 1)")
                while not session.run(f"SELECT amount FROM target WHERE id = {key}"):
                    assert time.monotonic() - sent < PROBE_TIMEOUT_SECONDS, "the job is stuck"
                times_ms.append((time.monotonic() - sent) * 1000)
            rate = session.number("SELECT COUNT(*) FROM source") / (time.monotonic() - began)
    median, p99 = statistics.median(times_ms), statistics.quantiles(times_ms, n=100)[98]
    print(f"{title}: median {median:.1f} ms, p99 {p99:.1f} ms, at {rate:.0f} commits/s")
    return median <= MEDIAN_MS_MAX and p99 <= P99_MS_MAX


def cpu_seconds(server: Server) -> float:
    fields = Path(f"/proc/{server.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def idling(server: Server) -> bool:
    wait = 'SELECT id FROM changes@next("wait_ms" = "120000")'
    with pipeline(server, "idle") as session, ThreadPoolExecutor(IDLERS) as pool:
        for number in range(IDLERS):
            name = f"idle{number}"
            session.run(f"CREATE STREAM {name} ON TABLE source")
            session.run(f"CREATE JOB {name} ON STREAM {name} DO {COPY.format(name)}")
        readers = [pool.submit(Session(server, "idle").run, wait) for _ in range(IDLERS)]
        time.sleep(2)
        before = cpu_seconds(server)
        time.sleep(IDLE_SECONDS)
        percent = (cpu_seconds(server) - before) / IDLE_SECONDS * 100
        session.run("INSERT INTO source VALUES (1, 1)")
        assert all(reader.result() == 1 for reader in readers), "a reader was not waiting"
    print(f"{IDLERS} idle jobs and {IDLERS} waiting readers: {percent:.1f}% of a core")
    return percent < IDLE_PERCENT_MAX


def drain(server: Server, records: int) -> bool:
    consume = COPY.format(f'changes@next("max_rows" = "{BATCH_ROWS}")')
    numbers = f'numbers("number" = "{COMMIT_ROWS}")'
    times_ms = []
    with pipeline(server, "backlog") as session:
        for first in range(0, records, COMMIT_ROWS):
            session.run(f"INSERT INTO source SELECT {first} + number, number FROM {numbers}")
        for _ in range(records // BATCH_ROWS):
            began = time.monotonic()
            assert session.run(consume) == BATCH_ROWS, "a batch is not full"
            times_ms.append((time.monotonic() - began) * 1000)
        assert session.number("SELECT COUNT(*) FROM target") == records, "rows are missing"
    size = len(times_ms) // 10
    tenths = [statistics.median(times_ms[n * size : (n + 1) * size]) for n in range(10)]
    shown = " ".join(f"{ms:.1f}" for ms in tenths)
    print(f"{records:,} records drained in {sum(times_ms) / 1000:.1f} s")
    print(f"median ms for a batch of {BATCH_ROWS:,}, in each tenth of the drain: {shown}")
    return max(tenths) <= UNEVENNESS_MAX * min(tenths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of freshet")
    parser.add_argument("--records", type=int, default=10_000_000, help="in the backlog")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        with standalone(arguments.binary, Path(directory, "standalone")) as server:
            met = [latency(server, "standalone"), idling(server)]
            latency(server, "standalone under load", WRITERS)
            met.append(drain(server, arguments.records))
        with cluster(arguments.binary, Path(directory, "cluster")) as server:
            latency(server, "3 + 3 cluster")
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
