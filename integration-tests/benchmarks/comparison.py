"""What the programs that compare one Freshet process with one peer have in common."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from report import CLUSTER, FRESHET
from servers import Server, cluster, standalone


def option_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of freshet")
    parser.add_argument("--cluster", action="store_true", help="also measure the 3 + 3 cluster")
    return parser


def freshet_systems(options: argparse.Namespace) -> list[str]:
    return [FRESHET, CLUSTER] if options.cluster else [FRESHET]


@contextmanager
def started(system: str, binary: Path) -> Iterator[Server]:
    """Runs one of the Freshet systems in a new folder, once earlier writes have left the cache."""
    os.sync()
    start = cluster if system == CLUSTER else standalone
    with tempfile.TemporaryDirectory() as folder, start(binary, Path(folder)) as server:
        yield server
