#!/usr/bin/env python3
"""Streams a large result to a client that stalls, and checks the server's peak heap.

Needs the `mariadb` shell.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servers import MIB, Server, standalone

HEAP_BYTES_MAX = 256 * MIB
STALL_SECONDS = 5

FILL = """
CREATE DATABASE bench;
CREATE TABLE bench.t (id BIGINT, name VARCHAR(64), amount DECIMAL(12, 2), at DATETIME)
UNIQUE KEY (id);
INSERT INTO bench.t
SELECT number, CONCAT('customer-', MD5(number)), number / 100, FROM_UNIXTIME(1700000000 + number)
FROM numbers("number" = "{rows}");
SELECT COUNT(*) FROM bench.t;
FLUSH TABLES;
"""


def read_all(server: Server, stall_seconds: float) -> tuple[int, int]:
    """Reads the whole table, and returns its numbers of rows and bytes."""
    rows = size = 0
    with subprocess.Popen(server.shell("SELECT * FROM bench.t"), stdout=subprocess.PIPE) as client:
        assert client.stdout is not None
        time.sleep(stall_seconds)
        while chunk := client.stdout.read(MIB):
            rows += chunk.count(b"\n")
            size += len(chunk)
    return rows, size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the freshet program")
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()

    passed = True
    with tempfile.TemporaryDirectory() as directory:
        with standalone(arguments.binary, Path(directory)) as server:
            fill = FILL.format(rows=arguments.rows)
            subprocess.run(server.shell(fill), stdout=subprocess.DEVNULL, check=True)
        # Restart the server, so that its heap has nothing left over from the write.
        with standalone(arguments.binary, Path(directory)) as server:
            for client, stall_seconds in [("stalling", STALL_SECONDS), ("steady", 0)]:
                start = time.monotonic()
                with server.heap_samples() as samples:
                    rows, size = read_all(server, stall_seconds)
                seconds = time.monotonic() - start - stall_seconds
                print(
                    f"{client} client: {rows:,} rows, {size / MIB:.0f} MiB in {seconds:.1f} s; "
                    f"peak heap {max(samples) / MIB:.0f} MiB"
                )
                passed &= rows == arguments.rows and max(samples) < HEAP_BYTES_MAX
    print("passed" if passed else f"FAILED: rows are missing, or past {HEAP_BYTES_MAX // MIB} MiB")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
