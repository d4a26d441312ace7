#!/usr/bin/env python3
"""Measures single-row upserts, updates and selects through sysbench, on Freshet and PostgreSQL.

The table records its changes: in a binlog with before-images, or through a trigger. After each
run, the table must account for every statement that sysbench counted.
"""

import re
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from comparison import freshet_systems, option_parser, started
from peers import POSTGRES_PORT, PostgresSession, postgres_server
from report import POSTGRES, markdown
from servers import HOST, Server
from steps import BINLOG, KEYED, Freshet, Rows

ROWS = 100_000
SECONDS = 10
WORKS = ("upsert", "update", "select")
CLIENT_COUNTS = (32, 1)
COLUMNS = "id BIGINT, status VARCHAR(16), amount DECIMAL(10,2)"


def sysbench(target: list[str], table: str, rows: int, *flags: str) -> tuple[int, float]:
    """Runs sysbench, and returns the number of statements, in all and per second."""
    script = Path(__file__).with_name("commits.lua")
    command = ["sysbench", str(script), *target, f"--into={table}", f"--rows={rows}", *flags, "run"]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = re.search(r"transactions:\s+(\d+)\s+\(([\d.]+) per sec", report)
    assert found, report
    return int(found[1]), float(found[2])


def freshet_target(server: Server) -> list[str]:
    login = [f"--mysql-host={HOST}", f"--mysql-port={server.query_port}", "--mysql-user=root"]
    return ["--db-driver=mysql", *login, "--mysql-db=race"]


@dataclass(frozen=True)
class CommitsTable:
    """The table `commits` on one system."""

    sql: Callable[[str], Rows]
    # The options with which sysbench reaches the system.
    target: list[str]
    # Where the table's changes can be counted.
    changes: str

    def rate(self, work: str, clients: int, seconds: int = SECONDS) -> float:
        before = self.totals()
        flags = f"--work={work}", f"--threads={clients}", f"--time={seconds}"
        count, rate = sysbench(self.target, "commits", ROWS, *flags)
        rows, amount, changes = (new - old for old, new in zip(before, self.totals(), strict=True))
        assert rows == 0, f"{rows} keys were added"
        assert changes == (0 if work == "select" else count), f"{changes} changes, of {count}"
        assert work != "update" or amount == count, f"{count} updates added {amount}"
        return rate

    def totals(self) -> list[int]:
        (table,) = self.sql("SELECT COUNT(*), FLOOR(SUM(amount)) FROM commits")
        (changes,) = self.sql(f"SELECT COUNT(*) FROM {self.changes}")
        return [int(str(total)) for total in (*table, *changes)]

    def race_rates(self) -> dict[str, float]:
        return {f"commits_{clients}": self.rate("upsert", clients) for clients in CLIENT_COUNTS}


def freshet_commits(server: Server) -> CommitsTable:
    freshet = Freshet(server)
    freshet.sql(f"CREATE TABLE commits ({COLUMNS}) {KEYED} PROPERTIES ({BINLOG})")
    freshet.sql(f"""INSERT INTO commits
        SELECT number, 'created', 1 FROM numbers("number" = "{ROWS}")""")
    return CommitsTable(freshet.sql, freshet_target(server), 'binlog("table" = "commits")')


def postgres_commits(postgres: PostgresSession) -> CommitsTable:
    postgres.sql(f"""CREATE TABLE commits ({COLUMNS}, PRIMARY KEY (id));
        INSERT INTO commits SELECT id, 'created', 1 FROM generate_series(0, {ROWS - 1}) id;
        CREATE TABLE commit_changes (seq BIGSERIAL, before commits, after commits);
        CREATE FUNCTION track_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
          INSERT INTO commit_changes (before, after) VALUES (OLD, NEW); RETURN NULL;
        END $$;
        CREATE TRIGGER track AFTER INSERT OR UPDATE ON commits
          FOR EACH ROW EXECUTE FUNCTION track_commit()""")
    postgres.sql("CHECKPOINT")
    login = [f"--pgsql-host={HOST}", f"--pgsql-port={POSTGRES_PORT}", "--pgsql-user=postgres"]
    upsert = "ON CONFLICT (id) DO UPDATE SET status = excluded.status, amount = excluded.amount"
    target = ["--db-driver=pgsql", *login, "--pgsql-db=postgres", f"--clause={upsert}"]
    return CommitsTable(postgres.sql, target, "commit_changes")


def rates(table: CommitsTable, runs: Iterable[tuple[str, int]], seconds: int) -> list[float]:
    return [table.rate(work, clients, seconds) for work, clients in runs]


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--clients", nargs="+", type=int, default=CLIENT_COUNTS)
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for each figure")
    options = parser.parse_args()

    runs = [(work, clients) for work in options.only for clients in options.clients]
    with postgres_server():
        theirs = rates(postgres_commits(PostgresSession()), runs, options.seconds)
    columns = [
        ["Work", *(f"{work.title()}s, {n} client{'s' * (n != 1)}" for work, n in runs)],
        [POSTGRES, *(f"{rate:,.0f}/s" for rate in theirs)],
    ]
    for system in freshet_systems(options):
        with started(system, options.binary) as server:
            ours = rates(freshet_commits(server), runs, options.seconds)
        ratios = (f"{own / peer:.2f}" for own, peer in zip(ours, theirs, strict=True))
        columns.append([system, *(f"{rate:,.0f}/s" for rate in ours)])
        columns.append([f"Times {POSTGRES}'s rate", *ratios])
    print(markdown(zip(*columns, strict=True)))


if __name__ == "__main__":
    main()
