#!/usr/bin/env python3
"""Takes one tablet with 2.5 GiB of text in 5,000 rows through every step of storage.

The rows would fit in one Arrow batch, but the text would not. It fails if an answer is wrong, or
if the heap passes twice `mem_limit`. Needs 10 GiB in TMPDIR, and the `mariadb` shell.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servers import MIB, Server, standalone

MEM_LIMIT_MIB = 512
ROWS = 5000
STATEMENT_ROWS = 50
LENGTH = MIB // 2

CREATE = """
CREATE DATABASE bench;
CREATE TABLE bench.t (k INT, n INT, v STRING) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 1
PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",
    "binlog.need_historical_value" = "true");
"""
NUMBERS = 'FROM numbers("number" = "{}")'
INSERTS = "".join(
    f"INSERT INTO t SELECT number * {ROWS // STATEMENT_ROWS} + {first}, 0, REPEAT('x', {LENGTH}) "
    f"{NUMBERS.format(STATEMENT_ROWS)};"
    for first in range(ROWS // STATEMENT_ROWS)
)
PARTIAL_UPDATE = f"""SET enable_unique_key_partial_update = true;
    INSERT INTO t (k, n) SELECT number, 1 {NUMBERS.format(ROWS)};"""

# Each step has a title, its SQL, and how many copies of the table's text its answer holds.
STEPS = [
    ("A transaction reads its own rows", f"BEGIN; {INSERTS} SELECT v FROM t; COMMIT", 1),
    ("A scan", "SELECT v FROM t; CREATE STREAM s ON TABLE t", 1),
    ("A partial update, and its net change", f"{PARTIAL_UPDATE} SELECT v FROM s", 2),
    ("Compaction, and a scan", "ADMIN COMPACT TABLE t; SELECT v FROM t", 1),
    ("A delete, and the net change", "DELETE FROM t WHERE n = 1; SELECT v FROM s", 1),
]


def text_bytes(server: Server, sql: str) -> int:
    """Counts the text in the answers as it comes, since they are too large to hold."""
    with subprocess.Popen(server.shell(f"USE bench; {sql}"), stdout=subprocess.PIPE) as shell:
        assert shell.stdout is not None
        return sum(line.count(b"x") for line in shell.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the freshet program")
    binary, passed = parser.parse_args().binary, True
    with (
        tempfile.TemporaryDirectory() as directory,
        standalone(binary, Path(directory), f"mem_limit = {MEM_LIMIT_MIB}M") as server,
    ):
        server.sql(CREATE)
        for name, sql, copies in STEPS:
            began = time.monotonic()
            with server.heap_samples() as samples:
                total = text_bytes(server, sql)
            seconds, peak_mib = time.monotonic() - began, max(samples) // MIB
            print(f"{name}: {total / MIB:.0f} MiB in {seconds:.1f} s; peak heap {peak_mib} MiB")
            passed &= total == copies * ROWS * LENGTH and peak_mib < 2 * MEM_LIMIT_MIB
    sys.exit(0 if passed else "an answer was wrong, or the heap too large")


if __name__ == "__main__":
    main()
