"""The steps of the race, which compares Freshet with other systems, and Freshet's side of it."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol

import pymysql
import requests
from orders import COLUMNS, NAMES, SCAN, SUMMARY, Files
from servers import HOST, Server

Rows = list[tuple[object, ...]]

KEYED = "UNIQUE KEY(id) DISTRIBUTED BY HASH(id) BUCKETS 4"
BINLOG = (
    '"binlog.enable" = "true", "binlog.format" = "ROW", "binlog.need_historical_value" = "true"'
)
SCANS = 5


class System(Protocol):
    def sql(self, sql: str) -> Rows: ...

    def load(self, path: Path) -> None:
        """Fills the empty table `orders`."""

    def follow(self) -> None:
        """Copies `orders` to `replica`, and starts to track its changes."""

    def upsert(self, path: Path) -> None: ...

    def delta(self) -> Rows:
        """Returns a summary of the net change that is not yet consumed, with its before-images."""

    def consume(self) -> None:
        """Applies that change to the copy, and moves the offset."""


class Freshet:
    """A write is timed until every bucket can be read, since backends apply it after the reply."""

    def __init__(self, server: Server) -> None:
        self.url = f"http://{HOST}:{server.http_port}/api/race"
        self.connection = pymysql.connect(
            host=HOST, port=server.query_port, user="root", autocommit=True
        )
        self.sql("CREATE DATABASE IF NOT EXISTS race")
        self.sql("USE race")

    def create(self, properties: str = BINLOG) -> "Freshet":
        clause = f"PROPERTIES ({properties})" if properties else ""
        self.sql(f"CREATE TABLE orders ({COLUMNS}) {KEYED} {clause}")
        self.sql(f"CREATE TABLE replica ({COLUMNS}) {KEYED}")
        return self

    def sql(self, sql: str) -> Rows:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def load(self, path: Path) -> None:
        self.upsert(path)

    def follow(self) -> None:
        self.sql("INSERT INTO replica SELECT * FROM orders")
        self.sql("CREATE STREAM changes ON TABLE orders")
        self.wait_until_readable("replica")

    def upsert(self, path: Path) -> None:
        self.stream_load("orders", path, {"column_separator": ","})
        self.wait_until_readable("orders")

    def stream_load(self, table: str, path: Path, headers: dict[str, str]) -> None:
        url = f"{self.url}/{table}/_stream_load"
        with path.open("rb") as body:
            reply = requests.put(url, data=body, auth=("root", ""), headers=headers).json()
        assert reply["Status"] == "Success", reply

    def delta(self) -> Rows:
        return self.sql(f"SELECT {SUMMARY} FROM changes")

    def consume(self) -> None:
        self.sql(f"""INSERT INTO replica SELECT {NAMES} FROM changes
            WHERE __DORIS_STREAM_CHANGE_TYPE_COL__ IN ('APPEND', 'UPDATE_AFTER')""")
        self.wait_until_readable("replica")

    def wait_until_readable(self, table: str) -> None:
        self.sql(f"SELECT id FROM {table} WHERE id < 64")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def upsert_seconds(system: System, paths: Iterable[Path]) -> float:
    return sum(seconds(partial(system.upsert, path)) for path in paths)


def cycle_seconds(system: System, paths: Iterable[Path]) -> float:
    """The median time to upsert a file and to consume its changes."""
    times = (upsert_seconds(system, [path]) + seconds(system.consume) for path in paths)
    return statistics.median(times)


def scan_seconds(system: System) -> float:
    return statistics.median(seconds(partial(system.sql, SCAN)) for _ in range(SCANS))


def checked_summary(system: System) -> Rows:
    table, copy = (system.sql(f"SELECT {SUMMARY} FROM {name}") for name in ("orders", "replica"))
    assert table == copy, f"the copy differs: {copy}, not {table}"
    return table


def race(system: System, files: Files, few: list[Path]) -> tuple[dict[str, float], list[str]]:
    """The seconds that each step took, and the answers, on which all systems must agree."""
    answers: Rows = []
    times = {"load": seconds(partial(system.load, files.base))}
    system.follow()
    times["upsert"] = upsert_seconds(system, files.batches)
    times["delta"] = seconds(lambda: answers.extend(system.delta()))
    times["consume"] = seconds(system.consume)
    times["cycle"] = cycle_seconds(system, few)
    times["scan"] = scan_seconds(system)
    answers += checked_summary(system) + system.sql(SCAN)
    return times, [str(value) for row in answers for value in row]
