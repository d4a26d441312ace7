"""Single-row commits through sysbench, into a table that records its changes."""

import re
import subprocess
from pathlib import Path

from peers import POSTGRES_PORT, Postgres
from servers import HOST, Server
from steps import BINLOG, KEYED, Freshet

ROWS = 100_000
SECONDS = 10
CLIENT_COUNTS = (32, 1)
COLUMNS = "id BIGINT, status VARCHAR(16), amount DECIMAL(10,2)"


def upsert_rows(target: list[str], table: str, rows: int, *flags: str) -> float:
    """Runs sysbench, and returns the number of commits per second."""
    script = Path(__file__).with_name("commits.lua")
    command = ["sysbench", str(script), *target, f"--into={table}", f"--rows={rows}", *flags, "run"]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rate = re.search(r"transactions:\s+\d+\s+\(([\d.]+) per sec", report)
    assert rate, report
    return float(rate[1])


def freshet_target(server: Server) -> list[str]:
    login = [f"--mysql-host={HOST}", f"--mysql-port={server.query_port}", "--mysql-user=root"]
    return ["--db-driver=mysql", *login, "--mysql-db=race"]


def rates(target: list[str]) -> dict[str, float]:
    return {
        f"commits_{clients}": upsert_rows(
            target, "commits", ROWS, f"--threads={clients}", f"--time={SECONDS}"
        )
        for clients in CLIENT_COUNTS
    }


def freshet_rates(server: Server) -> dict[str, float]:
    freshet = Freshet(server)
    freshet.sql(f"CREATE TABLE commits ({COLUMNS}) {KEYED} PROPERTIES ({BINLOG})")
    freshet.sql(f"""INSERT INTO commits
        SELECT number, 'created', 1 FROM numbers("number" = "{ROWS}")""")
    return rates(freshet_target(server))


def postgres_rates(postgres: Postgres) -> dict[str, float]:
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
    return rates(["--db-driver=pgsql", *login, "--pgsql-db=postgres", f"--clause={upsert}"])
