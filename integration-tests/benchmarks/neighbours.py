#!/usr/bin/env python3
"""Measures what heavy work costs other clients, and what it leaves in memory.

It fails if a target is missed. Needs pymysql.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pymysql
from servers import HOST, MIB, Server, standalone

MEM_LIMIT_MIB = 512
HEAVY_JOINS = 4
WAIT_MS_MAX = 250
PROBE_PAUSE_SECONDS = 0.01
COOL_DOWN_SECONDS = 5
JOBS = 1000
JOBS_SECONDS_MAX = 120
BINLOG = """PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",
    "binlog.need_historical_value" = "true")"""


def run(server: Server, *statements: str) -> list[tuple[object, ...]]:
    link = pymysql.connect(host=HOST, port=server.query_port, user="root", autocommit=True)
    with link, link.cursor() as cursor:
        for statement in ("CREATE DATABASE IF NOT EXISTS d", "USE d", *statements):
            cursor.execute(statement)
        return list(cursor.fetchall())


def numbers(count: int) -> str:
    return f'FROM numbers("number" = "{count}")'


def beside_heavy_joins(server: Server) -> bool:
    run(
        server,
        f"CREATE TABLE pairs AS SELECT number k, number % 20 g {numbers(90_000)}",
        "CREATE TABLE small (k INT, v INT) UNIQUE KEY (k)",
    )
    join = "SELECT COUNT(*) FROM pairs a JOIN pairs b ON a.g = b.g AND a.k + b.k = 7"
    probes = ["SELECT 1", "INSERT INTO d.small VALUES (1, 1)", "SELECT v FROM d.small WHERE k = 1"]
    longest = dict.fromkeys(probes, 0.0)
    link = pymysql.connect(host=HOST, port=server.query_port, user="root", autocommit=True)
    with ThreadPoolExecutor(HEAVY_JOINS) as pool, link, link.cursor() as cursor:
        joins = [pool.submit(run, server, join) for _ in range(HEAVY_JOINS)]
        while not all(each.done() for each in joins):
            for probe in probes:
                time.sleep(PROBE_PAUSE_SECONDS)
                began = time.monotonic()
                cursor.execute(probe)
                longest[probe] = max(longest[probe], (time.monotonic() - began) * 1000)
        assert all(each.result() == [(0,)] for each in joins), "a join's answer is wrong"
    for probe, wait in longest.items():
        print(f"{probe}: at most {wait:.0f} ms beside {HEAVY_JOINS} heavy joins")
    return max(longest.values()) <= WAIT_MS_MAX


def within_memory(server: Server, name: str, work: Callable[[], object]) -> bool:
    began = time.monotonic()
    with server.heap_samples() as samples:
        work()
    seconds = time.monotonic() - began
    time.sleep(COOL_DOWN_SECONDS)
    peak, after = max(samples) // MIB, server.heap_bytes() // MIB
    print(f"{name}: {seconds:.1f} s, a peak of {peak} MiB, and {after} MiB afterwards")
    return peak <= 2 * MEM_LIMIT_MIB and after <= MEM_LIMIT_MIB


def large_work(server: Server) -> bool:
    def load() -> None:
        run(
            server,
            "CREATE TABLE text (k BIGINT, v STRING) UNIQUE KEY (k)",
            f"INSERT INTO text SELECT number, REPEAT('x', 1000) {numbers(2_000_000)}",
        )

    def join() -> None:
        sql = "SELECT COUNT(*) FROM text a JOIN text b ON a.k = b.k AND a.v <= b.v"
        assert run(server, sql) == [(2_000_000,)], "the join's answer is wrong"

    def long_text() -> None:
        rows = run(
            server,
            "CREATE TABLE pages LIKE text",
            f"INSERT INTO pages SELECT number, REPEAT('x', 300000) {numbers(8192)}",
            "SELECT SUM(LENGTH(v)) FROM pages",
        )
        assert rows == [(8192 * 300_000,)], "some of the text is missing"

    steps = {
        "writing 2 GB": load,
        "joining it to itself": join,
        "writing and reading 8,192 values of 300 kB": long_text,
    }
    met = [within_memory(server, name, work) for name, work in steps.items()]
    return all(met)


def many_jobs(server: Server) -> None:
    run(server, f"CREATE TABLE source (k BIGINT, v STRING) UNIQUE KEY (k) {BINLOG}")
    definitions = (
        "CREATE STREAM s# ON TABLE source",
        "CREATE TABLE copy# (k BIGINT, v STRING) DISTRIBUTED BY HASH (k) BUCKETS 1",
        "CREATE JOB j# ON STREAM s# DO INSERT INTO copy# SELECT * FROM s#",
    )
    run(server, *(sql.replace("#", str(job)) for job in range(JOBS) for sql in definitions))
    run(server, f"INSERT INTO source SELECT number, REPEAT('x', 100) {numbers(1000)}")
    copied = "SELECT COUNT(*) FROM information_schema.job_runs WHERE ROWS_WRITTEN = 1000"
    deadline = time.monotonic() + JOBS_SECONDS_MAX
    while run(server, copied) != [(JOBS,)]:
        assert time.monotonic() < deadline, "some jobs have not run"
        time.sleep(0.1)


def many_tablets(server: Server) -> None:
    rows = run(
        server,
        f"""CREATE TABLE days (p INT, k INT) UNIQUE KEY (p, k)
        PARTITION BY RANGE (p) (FROM (0) TO (5000) INTERVAL 1)
        DISTRIBUTED BY HASH (k) BUCKETS 10 {BINLOG}""",
        "CREATE STREAM changed_days ON TABLE days",
        f"INSERT INTO days SELECT number % 5000, number {numbers(250_000)}",
        "CREATE TABLE copied_days AS SELECT * FROM changed_days",
        "TRUNCATE TABLE days",
        "SELECT COUNT(*) FROM days",
    )
    assert rows == [(0,)], "the table is not empty"
    run(server, "DROP STREAM changed_days", "DROP TABLE days FORCE")


@contextmanager
def new_server(binary: Path) -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory() as directory,
        standalone(binary, Path(directory), f"mem_limit = {MEM_LIMIT_MIB}M") as server,
    ):
        yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of freshet")
    binary = parser.parse_args().binary
    with new_server(binary) as server:
        met = [beside_heavy_joins(server), large_work(server)]
    # Jobs and tablets take memory for as long as they exist, so each of these has its own server.
    for name, work in {
        "creating 1,000 jobs and waking them with one commit": many_jobs,
        "filling, consuming, truncating and dropping 50,000 tablets": many_tablets,
    }.items():
        with new_server(binary) as server:
            met.append(within_memory(server, name, partial(work, server)))
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
