"""The race's steps as implemented on PostgreSQL, DuckLake and Delta Lake."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import deltalake
import duckdb
import duckdb_extensions
import psycopg
import pyarrow as pa
from orders import COLUMNS, NAMES, SCHEMA, SQL_TYPES, SUMMARY
from pyarrow import csv
from servers import HOST, MIB
from steps import Rows

POSTGRES_PORT = 15432


@contextmanager
def postgres_server() -> Iterator[None]:
    """Runs PostgreSQL with its default durability, and enough memory to hold the tables."""
    with tempfile.TemporaryDirectory() as directory:
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(directory, user)

        def run(program: str, *arguments: str) -> None:
            command = [program, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, cwd=directory, user=user, stdout=subprocess.DEVNULL, check=True)

        run("initdb", "-U", "postgres", "-A", "trust")
        place = f"-p {POSTGRES_PORT} -k {directory} -c listen_addresses={HOST}"
        options = f"{place} -c shared_buffers=4GB -c max_wal_size=8GB"
        run("pg_ctl", "-l", f"{directory}/log", "-o", options, "-w", "start")
        try:
            yield
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


class PostgresSession:
    def __init__(self) -> None:
        self.connection = psycopg.connect(
            host=HOST, port=POSTGRES_PORT, user="postgres", autocommit=True
        )

    def sql(self, sql: str) -> Rows:
        cursor = self.connection.execute(sql.encode(), prepare=False)
        return list(cursor.fetchall()) if cursor.description else []


class Postgres(PostgresSession):
    """Statement triggers fill a table of changes, which a consumer empties in its transaction."""

    ASSIGN = ", ".join(f"{name} = excluded.{name}" for name in SQL_TYPES if name != "id")

    def __init__(self) -> None:
        super().__init__()
        self.sql(f"""
            SET work_mem = '1GB'; SET temp_buffers = '256MB';
            CREATE TABLE orders ({COLUMNS}, PRIMARY KEY (id));
            CREATE TABLE replica (LIKE orders INCLUDING ALL);
            CREATE TABLE changes (seq BIGSERIAL, is_before BOOL, {COLUMNS});
            CREATE TEMP TABLE batch ({COLUMNS});
            CREATE FUNCTION track() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
              IF TG_OP = 'UPDATE' THEN
                INSERT INTO changes (is_before, {NAMES}) SELECT true, * FROM olds;
              END IF;
              INSERT INTO changes (is_before, {NAMES}) SELECT false, * FROM news;
              RETURN NULL;
            END $$""")

    def load(self, path: Path, table: str = "orders") -> None:
        statement = f"COPY {table} FROM STDIN (FORMAT csv)".encode()
        with self.connection.cursor().copy(statement) as copy, path.open("rb") as file:
            while block := file.read(MIB):
                copy.write(block)

    def follow(self) -> None:
        track = "FOR EACH STATEMENT EXECUTE FUNCTION track()"
        self.sql(f"""INSERT INTO replica SELECT * FROM orders;
            CREATE TRIGGER i AFTER INSERT ON orders REFERENCING NEW TABLE news {track};
            CREATE TRIGGER u AFTER UPDATE ON orders
              REFERENCING OLD TABLE olds NEW TABLE news {track}""")
        self.sql("VACUUM ANALYZE")
        self.sql("CHECKPOINT")

    def upsert(self, path: Path) -> None:
        self.load(path, "batch")
        self.sql(f"""INSERT INTO orders SELECT * FROM batch ORDER BY id
            ON CONFLICT (id) DO UPDATE SET {self.ASSIGN}; TRUNCATE batch""")

    def delta(self) -> Rows:
        return self.sql(f"""SELECT {SUMMARY} FROM (
              SELECT *, MIN(seq) OVER by_key AS first, MAX(seq) OVER by_key AS last FROM changes
              WINDOW by_key AS (PARTITION BY id)) c
            WHERE seq = last OR (seq = first AND is_before)""")

    def consume(self) -> None:
        self.sql(f"""INSERT INTO replica
            SELECT DISTINCT ON (id) {NAMES} FROM changes ORDER BY id, seq DESC
            ON CONFLICT (id) DO UPDATE SET {self.ASSIGN}; TRUNCATE changes""")


def net_change(changes: str, kind: str, version: str) -> str:
    """Each key's first before-image and last row, from a lake's change feed."""
    return f"""FROM {changes} QUALIFY CASE {kind}
        WHEN 'update_preimage' THEN {version} = MIN({version}) OVER (PARTITION BY id)
        ELSE {version} = MAX({version}) OVER (PARTITION BY id) END"""


def last_rows(changes: str, kind: str, version: str) -> str:
    return f"""SELECT {NAMES} FROM {changes} WHERE {kind} <> 'update_preimage'
        QUALIFY {version} = MAX({version}) OVER (PARTITION BY id)"""


class DuckLake:
    def __init__(self, folder: Path) -> None:
        duckdb_extensions.import_extension("ducklake")
        self.connection = duckdb.connect()
        self.sql(f"""ATTACH 'ducklake:{folder}/lake.db' AS lake; USE lake;
            CREATE TABLE orders ({COLUMNS}); CREATE TABLE replica ({COLUMNS});
            CREATE TABLE position (consumed BIGINT)""")

    def sql(self, sql: str) -> Rows:
        return list(self.connection.execute(sql).fetchall())

    def load(self, path: Path) -> None:
        self.sql(f"INSERT INTO orders {self.read(path)}")

    def follow(self) -> None:
        self.sql(f"INSERT INTO replica FROM orders; INSERT INTO position VALUES ({self.newest()})")

    def upsert(self, path: Path) -> None:
        self.merge("orders", self.read(path))

    def delta(self) -> Rows:
        net = net_change(self.changes(), "change_type", "snapshot_id")
        return self.sql(f"SELECT {SUMMARY} FROM ({net})")

    def consume(self) -> None:
        self.sql("BEGIN")
        self.merge("replica", last_rows(self.changes(), "change_type", "snapshot_id"))
        self.sql(f"UPDATE position SET consumed = {self.newest()}; COMMIT")

    def read(self, path: Path) -> str:
        options = f"auto_detect = false, header = false, columns = {SQL_TYPES}"
        return f"FROM read_csv('{path}', {options})"

    def newest(self) -> object:
        return self.sql("SELECT MAX(snapshot_id) FROM lake.snapshots()")[0][0]

    def changes(self) -> str:
        first = self.sql("SELECT consumed + 1 FROM position")[0][0]
        return f"lake.table_changes('orders', {first}, {self.newest()})"

    def merge(self, table: str, source: str) -> None:
        self.sql(f"""MERGE INTO {table} USING ({source}) s USING (id)
            WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT""")


class DeltaLake:
    """Delta Lake has no transaction across tables, so the offset is kept in memory."""

    FEED = ("changes", "_change_type", "_commit_version")

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.consumed = 0

    def sql(self, sql: str) -> Rows:
        query = deltalake.QueryBuilder()
        for name in ("orders", "replica"):
            query = query.register(name, self.table(name))
        rows = pa.table(query.execute(sql).read_all())
        return list(zip(*(column.to_pylist() for column in rows.columns), strict=True))

    def load(self, path: Path) -> None:
        feed = {"delta.enableChangeDataFeed": "true"}
        deltalake.write_deltalake(self.folder / "orders", self.read(path), configuration=feed)

    def follow(self) -> None:
        rows = self.table("orders").to_pyarrow_table(engine="datafusion")
        deltalake.write_deltalake(self.folder / "replica", rows)
        self.consumed = self.table("orders").version()

    def upsert(self, path: Path) -> None:
        self.merge("orders", self.read(path))

    def delta(self) -> Rows:
        summary = f"SELECT {SUMMARY} FROM ({net_change(*self.FEED)})"
        return list(self.changes().execute(summary).fetchall())

    def consume(self) -> None:
        self.merge("replica", self.changes().execute(last_rows(*self.FEED)).to_arrow_table())
        self.consumed = self.table("orders").version()

    def table(self, name: str) -> deltalake.DeltaTable:
        return deltalake.DeltaTable(self.folder / name)

    def read(self, path: Path) -> pa.Table:
        types = csv.ConvertOptions(column_types=SCHEMA)
        return csv.read_csv(path, csv.ReadOptions(column_names=SCHEMA.names), convert_options=types)

    def merge(self, name: str, rows: pa.Table) -> None:
        merger = self.table(name).merge(rows, "t.id = s.id", source_alias="s", target_alias="t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    def changes(self) -> duckdb.DuckDBPyConnection:
        feed = self.table("orders").load_cdf(starting_version=self.consumed + 1)
        rows = pa.table(feed.read_all())
        # pyarrow cannot filter string views for DuckDB.
        plain = [
            field.with_type(pa.string()) if field.type == pa.string_view() else field
            for field in rows.schema
        ]
        return duckdb.connect().register("changes", rows.cast(pa.schema(plain)))
