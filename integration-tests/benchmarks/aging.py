#!/usr/bin/env python3
"""Measures how Freshet's speed and size hold up as tables grow and history piles up."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from commits import freshet_target, sysbench
from orders import Files
from servers import MIB, disk_bytes, standalone
from steps import (
    BINLOG,
    Freshet,
    checked_summary,
    cycle_seconds,
    scan_seconds,
    seconds,
    upsert_seconds,
)

ROWS = 5_000_000
CYCLES = 25
BINLOG_ROUNDS = 3
COMMITS = 200_000
STEADY_SECONDS = 240
STEADY_REPORTS = 4


def churned(freshet: Freshet, files: Files) -> Freshet:
    """Loads, upserts and consumes as the race does before its cycle step."""
    freshet.load(files.base)
    freshet.follow()
    upsert_seconds(freshet, files.batches)
    freshet.consume()
    return freshet


def speed(freshet: Freshet, files: Files) -> str:
    cycle, scan = cycle_seconds(freshet, files.few(CYCLES)), scan_seconds(freshet)
    checked_summary(freshet)
    return f"cycle {cycle * 1000:.1f} ms, GROUP BY {scan * 1000:.0f} ms"


def binlog(binary: Path, folder: Path) -> None:
    files = Files(folder / "files", ROWS)
    times: dict[str, list[float]] = {BINLOG: [], "": []}
    for _ in range(BINLOG_ROUNDS):
        for properties, taken in times.items():
            with tempfile.TemporaryDirectory() as data, standalone(binary, Path(data)) as server:
                freshet = Freshet(server).create(properties)
                freshet.load(files.base)
                os.sync()
                taken.append(upsert_seconds(freshet, files.batches))
    recorded, plain = map(statistics.median, times.values())
    print(f"upserts: {recorded:.3f} s with a binlog, {plain:.3f} s without: {plain / recorded:.0%}")


def size(binary: Path, folder: Path) -> None:
    for rows in (ROWS // 10, ROWS, ROWS * 10):
        files = Files(folder / str(rows), rows)
        with (
            tempfile.TemporaryDirectory() as data,
            standalone(binary, Path(data), "mem_limit = 2G") as server,
        ):
            with server.heap_samples() as heap:
                freshet = churned(Freshet(server).create(), files)
            print(f"{rows:,} rows: {speed(freshet, files)}; peak heap {max(heap) // MIB} MiB")


def history(binary: Path, folder: Path) -> None:
    files = Files(folder / "files", ROWS)
    with standalone(binary, folder / "data") as server:
        freshet = churned(Freshet(server).create(), files)
        print(f"before: {speed(freshet, files)}")
        flags = ["--threads=32", "--time=0", f"--events={COMMITS}"]
        sysbench(freshet_target(server), "orders", ROWS, *flags)
        freshet.consume()
        print(f"after {COMMITS:,} commits: {speed(freshet, files)}")
    start = time.perf_counter()
    with standalone(binary, folder / "data") as server:
        freshet = Freshet(server)
        freshet.wait_until_readable("orders")
        print(f"restart, until the table is read: {time.perf_counter() - start:.2f} s")


def compact(binary: Path, folder: Path) -> None:
    files = Files(folder / "files", ROWS)
    with standalone(binary, folder / "data") as server:
        freshet = churned(Freshet(server).create(), files)
        freshet.sql('ALTER TABLE orders SET ("binlog.ttl_seconds" = "1")')
        time.sleep(2)
        taken = seconds(partial(freshet.sql, "ADMIN COMPACT TABLE orders"))
        freshet.sql("ADMIN COMPACT TABLE replica")
        rows = freshet.sql("SELECT COUNT(*) FROM orders")[0][0]
        stored = disk_bytes(folder / "data/be/segments") / 2 / MIB
        print(f"compacted in {taken:.1f} s: {rows:,} rows, {stored:.0f} MiB for each table")
        print(f"compacted: {speed(freshet, files)}")


def steady(binary: Path, folder: Path) -> None:
    files = Files(folder / "files", ROWS // 10)
    few = files.few(1000)
    with standalone(binary, folder / "data") as server:
        freshet = Freshet(server).create(f'{BINLOG}, "binlog.ttl_seconds" = "5"')
        churned(freshet, files)
        start, cycles = time.monotonic(), 0
        for report in range(1, STEADY_REPORTS + 1):
            peaks = [0, 0, 0]
            while time.monotonic() - start < STEADY_SECONDS * report / STEADY_REPORTS:
                cycle_seconds(freshet, (few[(cycles + n) % len(few)] for n in range(CYCLES)))
                cycles += CYCLES
                used = [disk_bytes(folder / "data"), server.heap_bytes(), server.open_files()]
                peaks = [max(pair) for pair in zip(peaks, used, strict=True)]
            print(
                f"{time.monotonic() - start:.0f} s, {cycles:,} cycles: at most {peaks[0] // MIB} "
                f"MiB of disk, {peaks[1] // MIB} MiB of heap and {peaks[2]} open files"
            )
        checked_summary(freshet)


def main() -> None:
    parts: list[Callable[[Path, Path], None]] = [binlog, size, history, compact, steady]
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the freshet program")
    parser.add_argument("--only", nargs="+", choices=named, default=named)
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            named[name](arguments.binary, Path(folder))


if __name__ == "__main__":
    main()
