#!/usr/bin/env python3
"""Wipes one backend of three, and times how fast it gets many small tablets back.

The clock runs from the new backend's start until the old one has been removed. It fails below
300 tablets a second. Needs the `mariadb` shell.
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from servers import PORT_OFFSET, backend, frontend

TABLETS_PER_SECOND_MIN = 300
BUCKETS = 4
TABLET_ROWS = 50
POLL_SECONDS = 0.1
TIMEOUT_SECONDS = 600

CREATE = """
CREATE DATABASE bench;
CREATE TABLE bench.t (p INT, k INT, v INT) UNIQUE KEY (p, k)
PARTITION BY RANGE (p) (FROM (0) TO ({partitions}) INTERVAL 1)
DISTRIBUTED BY HASH (k) BUCKETS {buckets}
PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",
    "binlog.need_historical_value" = "true");
INSERT INTO bench.t SELECT number % {partitions}, number, 0 FROM numbers("number" = "{rows}");
UPDATE bench.t SET v = 1 WHERE k % 7 = 0;
FLUSH TABLES;
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of freshet")
    parser.add_argument("--tablets", type=int, default=10_000)
    arguments = parser.parse_args()
    binary, partitions = arguments.binary, arguments.tablets // BUCKETS
    tablets = partitions * BUCKETS

    with tempfile.TemporaryDirectory() as name, ExitStack() as nodes:
        directory = Path(name)
        server = nodes.enter_context(frontend(binary, directory / "fe"))

        def start(number: int) -> ExitStack:
            running = nodes.enter_context(ExitStack())
            port = 9060 + PORT_OFFSET + number
            running.enter_context(backend(binary, directory / f"be{number}", server, port))
            return running

        *_, wiped = (start(number) for number in range(3))
        rows = tablets * TABLET_ROWS
        server.sql(CREATE.format(partitions=partitions, buckets=BUCKETS, rows=rows))
        wiped.close()
        shutil.rmtree(directory / "be2")

        began = time.monotonic()
        start(2)
        while len(server.sql("SHOW BACKENDS").splitlines()) > 3:
            assert time.monotonic() - began < TIMEOUT_SECONDS, "the repair has no end"
            time.sleep(POLL_SECONDS)
        seconds = time.monotonic() - began
        files = len(list((directory / "be2/be/segments").iterdir()))
        server.sql("ADMIN CHECK TABLE bench.t")

    rate = tablets / seconds
    print(f"{tablets:,} tablets in {seconds:.1f} s: {rate:.0f} a second, into {files:,} files")
    sys.exit(0 if rate >= TABLETS_PER_SECOND_MIN else "the target was missed")


if __name__ == "__main__":
    main()
