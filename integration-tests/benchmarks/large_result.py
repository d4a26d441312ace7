#!/usr/bin/env python3
"""Streams a large result to a client that stalls, and checks the server's peak heap.

The heap is the anonymous resident memory that Linux reports, which leaves out the segment files
that the server maps. Needs the `mariadb` shell.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20
HEAP_BYTES_MAX = 256 * MIB
STALL_SECONDS = 5
SAMPLE_SECONDS = 0.01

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


@contextmanager
def server(binary: Path, directory: str) -> Iterator[tuple[int, list[str]]]:
    """Gives its process id, and the command that runs the SQL which is added to it."""
    ports = ["--query-port=0", "--http-port=0", "--rpc-port=0"]
    command = [str(binary), "standalone", f"--data-dir={directory}", *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ready = re.search(r"query_port=(\d+)", process.stdout.readline())
            assert ready, "the server did not start"
            shell = ["mariadb", "--no-defaults", "--host=127.0.0.1", f"--port={ready[1]}"]
            yield process.pid, [*shell, "--user=root", "--quick", "--skip-column-names", "-e"]
        finally:
            process.terminate()


def heap_bytes(pid: int) -> int:
    found = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found, "the server has ended"
    return int(found[1]) << 10


@contextmanager
def heap_samples(pid: int) -> Iterator[list[int]]:
    samples = [heap_bytes(pid)]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(heap_bytes(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def read_all(shell: list[str], stall_seconds: float) -> tuple[int, int]:
    """The rows and the bytes of the result."""
    rows = size = 0
    with subprocess.Popen([*shell, "SELECT * FROM bench.t"], stdout=subprocess.PIPE) as client:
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
    binary = arguments.binary.resolve()

    passed = True
    with tempfile.TemporaryDirectory() as directory:
        with server(binary, directory) as (_, shell):
            fill = FILL.format(rows=arguments.rows)
            subprocess.run([*shell, fill], stdout=subprocess.DEVNULL, check=True)
        # A new process has nothing left over from the write.
        with server(binary, directory) as (pid, shell):
            for client, stall_seconds in [("stalling", STALL_SECONDS), ("steady", 0)]:
                start = time.monotonic()
                with heap_samples(pid) as samples:
                    rows, size = read_all(shell, stall_seconds)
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
