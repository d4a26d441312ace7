"""The databases that answer a statement, and what it means for two answers to agree."""

import json
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import duckdb
import pymysql
import sqlglot
from dialects import for_freshet, for_mysql
from pymysql.constants import FIELD_TYPE
from queries import Statement
from tables import WRITTEN, Table

HOST = "127.0.0.1"
FLOATS = (FIELD_TYPE.DOUBLE, FIELD_TYPE.FLOAT)
EXACT = (FIELD_TYPE.NEWDECIMAL, FIELD_TYPE.LONGLONG, FIELD_TYPE.LONG, FIELD_TYPE.TINY)
CLIENT_ERRORS = range(2000, 3000)
# Nearly all of MySQL's own wrong answers come from these rewrites.
MYSQL_REWRITES = [
    "derived_merge",
    "derived_condition_pushdown",
    "semijoin",
    "materialization",
    "hash_set_operations",
    "block_nested_loop",
]

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Answer:
    rows: tuple[Row, ...] = ()
    error: str | None = None
    # The rows as the server's own text.
    texts: tuple[Row, ...] = ()

    def agrees_with(self, other: "Answer", statement: Statement) -> bool:
        if self.error or other.error:
            return False
        if statement.is_ordered:
            return self.rows == other.rows
        return Counter(self.rows) == Counter(other.rows)


class Server:
    """Freshet or MySQL, in a database of its own."""

    def __init__(self, name: str, port: int, database: str, settings: list[str]) -> None:
        self.name, self.database, self.settings = name, database, settings
        self.is_mysql = name.startswith("MySQL")
        self._port = port
        self._connect()

    def load(self, tables: list[Table]) -> None:
        collation = " COLLATE utf8mb4_0900_bin" if self.is_mysql else ""
        self.drop()
        self.run(f"CREATE DATABASE {self.database}{collation}")
        self.use()
        for table in tables:
            for sql in table.statements(with_layout=not self.is_mysql):
                self.run(sql)

    def use(self) -> None:
        self.run(f"USE {self.database}")

    def drop(self) -> None:
        self.run(f"DROP DATABASE IF EXISTS {self.database}{'' if self.is_mysql else ' FORCE'}")

    def answer(self, statement: Statement) -> Answer:
        """Runs a statement. A write's answer is its table afterwards, and it is rolled back."""
        sql = (for_mysql if self.is_mysql else for_freshet)(statement.sql)
        try:
            if not statement.is_write:
                return self.run(sql)
            self.run("BEGIN")
            try:
                self.run(sql)
                return self.run(f"SELECT * FROM {WRITTEN}")
            finally:
                self.run("ROLLBACK")
        except pymysql.Error as error:
            if error.args[0] in CLIENT_ERRORS or not self._connection.open:
                self._connect()
                self.use()
            return Answer(error=str(error))

    def run(self, sql: str) -> Answer:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            types = [column[1] for column in cursor.description or []]
            texts = tuple(cursor.fetchall())
        rows = (tuple(map(_value, row, types)) for row in texts)
        return Answer(tuple(rows), texts=texts)

    def _connect(self) -> None:
        self._connection = pymysql.connect(
            host=HOST, port=self._port, user="root", autocommit=None, conv={}, ssl_disabled=True
        )
        for setting in self.settings:
            self.run(f"SET {setting}")


def mysql(port: int, database: str, with_rewrites: bool) -> Server:
    settings = ["NAMES utf8mb4 COLLATE utf8mb4_0900_bin", "sql_log_bin = 0"]
    settings += ["group_concat_max_len = 1000000", "max_execution_time = 5000"]
    if with_rewrites:
        return Server("MySQL", port, database, settings)
    switches = ",".join(f"{name}=off" for name in MYSQL_REWRITES)
    return Server("MySQL, plain", port, database, [*settings, f"optimizer_switch = '{switches}'"])


def duckdb_answer(tables: list[Table], statement: Statement) -> Answer:
    """Asks DuckDB for a second opinion. It has none where its JSON differs from MySQL's."""

    def run(sql: str) -> list[Row]:
        return list(connection.execute(sqlglot.transpile(sql, "mysql", "duckdb")[0]).fetchall())

    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as connection:
        try:
            for table in tables:
                for sql in table.statements(with_layout=False):
                    run(sql)
            rows = run(for_mysql(statement.sql))
            if statement.is_write:
                rows = run(f"SELECT * FROM {WRITTEN}")
        except (duckdb.Error, sqlglot.errors.SqlglotError) as error:
            return Answer(error=str(error))
    return Answer(tuple(tuple(map(_duckdb_value, row)) for row in rows))


def _value(text: str | None, field_type: int) -> object:
    """Parses a cell, so that numbers and JSON documents compare by value."""
    if text is None:
        return None
    if field_type == FIELD_TYPE.JSON:
        return "json", _frozen(json.loads(text, parse_float=Decimal))
    return Decimal(text) if field_type in EXACT or field_type in FLOATS else text


def _frozen(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((name, _frozen(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    # Python treats True as equal to 1, so booleans need values of their own.
    return {True: ("true",), False: ("false",)}[value] if isinstance(value, bool) else value


def _duckdb_value(value: object) -> object:
    if isinstance(value, int | float | Decimal):
        return Decimal(str(value + 0))
    if isinstance(value, str) and value.startswith("{"):
        return _value(value, FIELD_TYPE.JSON)
    return None if value is None else str(value)
