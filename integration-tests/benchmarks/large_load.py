#!/usr/bin/env python3
"""Loads a large CSV file by Stream Load, and checks the server's peak heap.

The heap is watched until the rows can be read. The file and the data take about three times the
file's size in TMPDIR. Needs `curl` and the `mariadb` shell.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servers import HOST, MIB, standalone

HEAP_BYTES_MAX = 1024 * MIB
BLOCK_ROWS = 100_000

CREATE = """
CREATE DATABASE bench;
CREATE TABLE bench.t (
    id BIGINT, customer INT, status VARCHAR(16), amount DECIMAL(12, 2), at DATETIME, note STRING
) UNIQUE KEY (id)
PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",
    "binlog.need_historical_value" = "true");
"""


def write_file(path: Path, size: int) -> int:
    """Writes rows with distinct, unordered keys, and returns how many."""
    statuses = ["new", "paid", "shipped", "returned"]
    block = "".join(
        f"{row * 7919 % BLOCK_ROWS + 1}@,{row * 31 % 50_000},{statuses[row % 4]},"
        f"{row * 37 % 100_000 / 100},2026-01-{row % 28 + 1:02} 10:{row % 60:02}:00,note {row}\n"
        for row in range(BLOCK_ROWS)
    ).encode()
    blocks = 0
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(block.replace(b"@", b"%06d" % blocks))
            blocks += 1
    return blocks * BLOCK_ROWS


def output(command: list[str]) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the freshet program")
    parser.add_argument("--mib", type=int, default=3072, help="the file's size")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "rows.csv")
        rows = write_file(file, arguments.mib * MIB)
        with standalone(arguments.binary, Path(directory, "data")) as server:
            output(server.shell(CREATE))
            curl = ["curl", "-sS", "--noproxy", "*", "-u", "root:", "-H", "column_separator: ,"]
            url = f"http://{HOST}:{server.http_port}/api/bench/t/_stream_load"
            start = time.monotonic()
            with server.heap_samples() as samples:
                reply = json.loads(output([*curl, "-T", str(file), url]))
                loaded = time.monotonic() - start
                found = int(output(server.shell("SELECT COUNT(*) FROM bench.t")))
            read = time.monotonic() - start
    print(
        f"{reply['Message']}: {found:,} of {rows:,} rows, {reply['LoadBytes'] / MIB:.0f} MiB; "
        f"loaded in {loaded:.1f} s and counted by {read:.1f} s; "
        f"peak heap {max(samples) / MIB:.0f} MiB"
    )
    passed = found == rows and max(samples) < HEAP_BYTES_MAX
    print("passed" if passed else f"FAILED: rows are missing, or past {HEAP_BYTES_MAX // MIB} MiB")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
