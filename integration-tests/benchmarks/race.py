#!/usr/bin/env python3
"""Races Freshet against PostgreSQL, DuckLake and Delta Lake, and checks that the answers agree."""

import argparse
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from commits import freshet_commits, postgres_commits
from orders import Files
from peers import DeltaLake, DuckLake, Postgres, postgres_server
from report import CLUSTER, FRESHET, POSTGRES, chart, table
from servers import Server, cluster, standalone
from steps import Freshet, race

CYCLES = 9

Result = tuple[dict[str, float], list[str]]
Start = Callable[[Path, Path], AbstractContextManager[Server]]


class Runner:
    """Runs the race on one system at a time, each in a new folder."""

    def __init__(self, binary: Path, files: Files) -> None:
        self.binary, self.files, self.few = binary, files, files.few(CYCLES)

    def freshet(self, start: Start, folder: Path) -> Result:
        with start(self.binary, folder) as server:
            figures, answers = race(Freshet(server).create(), self.files, self.few)
            return figures | freshet_commits(server).race_rates(), answers

    def postgres(self, _: Path) -> Result:
        with postgres_server():
            postgres = Postgres()
            figures, answers = race(postgres, self.files, self.few)
            return figures | postgres_commits(postgres).race_rates(), answers

    def systems(self) -> dict[str, Callable[[Path], Result]]:
        return {
            FRESHET: partial(self.freshet, standalone),
            POSTGRES: self.postgres,
            "DuckLake": lambda folder: race(DuckLake(folder), self.files, self.few),
            "Delta Lake": lambda folder: race(DeltaLake(folder), self.files, self.few),
            CLUSTER: partial(self.freshet, cluster),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the freshet program")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="+", metavar="SYSTEM", help="as the table names them")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()

    figures: dict[str, dict[str, float]] = {}
    agreed = None
    with tempfile.TemporaryDirectory() as scratch:
        systems = Runner(arguments.binary, Files(Path(scratch, "files"), arguments.rows)).systems()
        for name in arguments.only or systems:
            if name not in systems:
                parser.error(f"the systems are {list(systems)}")
            os.sync()
            with tempfile.TemporaryDirectory() as folder:
                figures[name], answers = systems[name](Path(folder))
            assert agreed in (None, answers), f"{name} answers {answers}, not {agreed}"
            agreed = answers
    print(table(figures))
    if arguments.chart:
        chart(figures, arguments.chart)


if __name__ == "__main__":
    main()
