"""Queries over more rows than a small `mem_limit` holds, so that their operators spill.

Each gives a count and a checksum of its rows.
"""

from choices import Choices
from expressions import Column, Scope
from queries import JOINS, SET_OPERATORS, Queries, Relation, Statement
from tables import READ

ROWS = 60_000
LARGE = "large"
CREATE = f"""CREATE TABLE {LARGE} DISTRIBUTED BY HASH(id) BUCKETS 3 AS SELECT
number DIV 2 AS id, NULLIF(number % 7, 6) AS a, NULLIF(number % 1000, 0) AS b, number % 3 AS c,
CAST(number % 41 / 4 AS DECIMAL(8, 2)) AS m, CAST(NULLIF(number % 5, 4) AS DOUBLE) AS f,
CAST(NULLIF(number % 11, 0) AS CHAR) AS s, DATE '2024-01-01' + INTERVAL number % 90 DAY AS d,
TIMESTAMP '2024-01-31 00:00:00' + INTERVAL number % 50 HOUR AS ts,
JSON_OBJECT('n', number % 13) AS j, LPAD(NULLIF(number % 50000, 7), 1000, 'x') AS pad
FROM numbers("number" = "{ROWS}")"""

# Equal values of these kinds have equal text, so their checksums agree.
KINDS = ["int", "text", "date"]
ALL_JOINS = [*JOINS[:3], "FULL JOIN", "LEFT SEMI JOIN", "LEFT ANTI JOIN"]


class LargeQueries(Queries):
    def __init__(self, choices: Choices) -> None:
        super().__init__(choices, queries_max=0)

    def statement(self) -> Statement:
        forms = [self._join, self._join, self._group, self._sort, self._number, self._set, self._in]
        rows = self.choose.among(forms)(self.choose.among(KINDS))
        checksum = "SUM(CRC32(CONCAT_WS('|', k0, pad)))"
        return Statement(f"SELECT COUNT(*), COUNT(k0), {checksum} FROM ({rows}) result")

    def _large(self) -> tuple[Relation, str]:
        table = self.table(LARGE)
        return table, table.columns[0].sql.replace(".id", ".pad")

    def _item(self, kind: str, columns: list[Column]) -> str:
        return self.items([kind], Scope(columns, []))

    def _join(self, kind: str) -> str:
        (left, pad), join = self._large(), self.choose.among(ALL_JOINS)
        if self.choose.one_in(2):
            right, other_pad = self._large()
            on = f"{pad} {self.choose.among(['=', '<=>'])} {other_pad}"
            on += f" AND {self.condition(Scope(left.columns + right.columns, []))}"
        else:
            right = self.table(self.choose.among(READ))
            high, low = (it.sql for it in right.columns[:2])
            on = f"{left.columns[2].sql} % 20 BETWEEN {low} AND {high}"
        columns = left.columns + ([] if "SEMI" in join or "ANTI" in join else right.columns)
        item = self._item(kind, columns)
        if self.choose.one_in(2):
            swapped = {"LEFT": "RIGHT", "RIGHT": "LEFT"}
            join = " ".join(swapped.get(word, word) for word in join.split())
            left, right = right, left
        return f"SELECT {item}, {pad} AS pad FROM {left.sql} {join} {right.sql} ON {on}"

    def _group(self, kind: str) -> str:
        table, pad = self._large()
        if self.choose.one_in(3):
            return f"SELECT DISTINCT {self._item(kind, table.columns)}, pad FROM {table.sql}"
        total = self.aggregate(kind, table.columns)
        return f"SELECT {total} AS k0, pad FROM {table.sql} GROUP BY {pad}"

    def _sort(self, kind: str) -> str:
        table, _ = self._large()
        order = self.order([kind, "text"])
        rows = f"SELECT {self._item(kind, table.columns)}, pad FROM {table.sql}"
        return f"{rows} {order} LIMIT 1000000 OFFSET {ROWS // 2}"

    def _number(self, _: str) -> str:
        table, pad = self._large()
        partition = self.choose.among(table.columns).sql
        call = self.choose.among(["RANK()", "COUNT(*)"])
        window = f"PARTITION BY {partition} ORDER BY {pad}"
        return f"SELECT {call} OVER ({window}) AS k0, pad FROM {table.sql}"

    def _set(self, kind: str) -> str:
        sides = [self._large()[0], self._large()[0]]
        selects = [f"SELECT {self._item(kind, it.columns)}, pad FROM {it.sql}" for it in sides]
        return f" {self.choose.among(SET_OPERATORS)} ".join(selects)

    def _in(self, _: str) -> str:
        (table, pad), (inner, inner_pad) = self._large(), self._large()
        rows = (
            f"SELECT {inner_pad} FROM {inner.sql} WHERE {self.condition(Scope(inner.columns, []))}"
        )
        return f"SELECT {pad} IN ({rows}) AS k0, pad FROM {table.sql}"
