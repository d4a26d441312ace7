"""Random expressions of a given kind, each with one determined value.

No number or document is turned into text, since equal ones may print differently, like 1 and 1.0.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from choices import Choices
from dialects import either
from tables import VALUES

KINDS = ["int", "int", "int", "text", "decimal", "double", "date", "datetime", "json", "scalar"]
NUMBERS = ["int", "decimal", "double"]
COMPARISONS = ["=", "<", ">", "<>", "<=", ">=", "="]

NULLS = {
    "int": "SIGNED",
    "decimal": "DECIMAL(8, 2)",
    "double": "DOUBLE",
    "text": "CHAR",
    "date": "DATE",
    "datetime": "DATETIME",
    "json": "JSON",
    "scalar": "JSON",
}


def _cast_for_duckdb(form: str, target: str) -> str:
    """DuckDB is given MySQL's text, and has to be told a type that MySQL would give anyway."""
    return either("", "CAST(") + form + either("", f" AS {target})")


# `{kind}` stands for a new expression, and `{same}` for one of the kind that is being built.
CHOICE_FORMS = [
    "COALESCE({same}, {same})",
    "CASE WHEN {condition} THEN {same} END",
    "IF({condition}, {same}, {same})",
    "CASE WHEN {condition} THEN {same} WHEN {condition} THEN {same} ELSE {same} END",
    "CASE {int} WHEN {int} THEN {same} ELSE {same} END",
]
FORMS = {
    "int": [
        "({int} + {int})",
        "({int} - {int})",
        "({int} * {int})",
        "({int} % NULLIF({int}, 0))",
        "({int} DIV NULLIF({int}, 0))",
        "(- {int})",
        "ABS({int})",
        "NULLIF({int}, {int})",
        "GREATEST({int}, {int})",
        _cast_for_duckdb("({condition})", "SIGNED"),
        "SIGN({decimal})",
        "CHAR_LENGTH({text})",
        "MONTH({date})",
        "HOUR({datetime})",
        "DATEDIFF({date}, {datetime})",
        "JSON_LENGTH({json})",
    ],
    "decimal": [
        "({decimal} + {int})",
        "({decimal} - {decimal})",
        "CAST({decimal} * {decimal} AS DECIMAL(30, 2))",
        "CAST({int} / NULLIF({int}, 0) AS DECIMAL(30, 2))",
        "ROUND({decimal}, 1)",
        "LEAST({decimal}, {int})",
    ],
    "double": [
        "({double} + {int})",
        "({double} * {int})",
        "(- {double})",
        "CEIL({double})",
        "NULLIF({double}, {double})",
    ],
    "text": [
        "CONCAT({text}, {text})",
        "UPPER({text})",
        "LEFT({text}, 1)",
        "TRIM({text})",
        "NULLIF({text}, {text})",
        "CAST({int} AS CHAR)",
        "DATE_FORMAT({date}, '%Y-%m')",
        "CAST(JSON_UNQUOTE(JSON_EXTRACT({json}, '$.s')) AS CHAR)",
    ],
    "date": [
        _cast_for_duckdb("({date} + INTERVAL ({int}) % 40 DAY)", "DATE"),
        _cast_for_duckdb("({date} - INTERVAL 1 MONTH)", "DATE"),
        "DATE({datetime})",
        "LAST_DAY({date})",
        "GREATEST({date}, {date})",
    ],
    "datetime": ["({datetime} + INTERVAL ({int}) % 40 HOUR)", "CAST({date} AS DATETIME)"],
    "json": [
        "JSON_OBJECT('n', {int} + 0, 's', {text})",
        "JSON_SET({json}, '$.n', {scalar})",
        "JSON_INSERT({json}, '$.l', JSON_ARRAY({scalar}, {decimal}))",
        "JSON_REMOVE({json}, '$.s')",
    ],
    # Scalars are the only JSON documents that MySQL sorts by value.
    "scalar": ["JSON_EXTRACT({json}, '$.n')", "JSON_EXTRACT({json}, '$.l[0]')"],
}
CONDITION_FORMS = [
    "{same} IS NULL",
    "{same} IS NOT NULL",
    "{same} <=> {same}",
    "({condition} AND {condition})",
    "({condition} OR {condition})",
    "({condition} AND {condition})",
    "(NOT ({condition}))",
    "({condition}) IS NOT TRUE",
    "({condition} XOR {condition})",
    "{text} LIKE CONCAT({text}, '%')",
    "{text} NOT LIKE '_%'",
    "{date} <= {datetime}",
    "{scalar} = {int} + 0",
    "{scalar} >= {decimal}",
    "{scalar} = 'a'",
    "JSON_CONTAINS({json}, {scalar}, '$.l')",
    "FALSE",
]
ORDERED_FORMS = [
    "{same} BETWEEN {same} AND {same}",
    "{same} IN ({constant}, {constant}, {constant}, {constant})",
    "{same} NOT IN ({constant}, {constant})",
    "{same} IN ({same}, {constant})",
]


@dataclass(frozen=True)
class Column:
    sql: str
    kind: str
    # True for an aggregate, which a subquery may not refer to.
    is_local: bool = False


@dataclass(frozen=True)
class Scope:
    own: list[Column]
    outer: list[Column]
    has_subqueries: bool = True

    def for_subquery(self) -> list[Column]:
        return [column for column in self.own if not column.is_local] + self.outer


class Expressions(ABC):
    def __init__(self, choices: Choices, queries_max: int) -> None:
        self.choose = choices
        self.queries_left = queries_max
        # DuckDB can judge only a statement without JSON.
        self.has_json = choices.one_in(3)

    def usable(self, options: list[str]) -> list[str]:
        """Filters out the kinds and forms that use JSON, unless this statement may use it."""
        return [it for it in options if self.has_json or not re.search("json|scalar", it)]

    def pick(self, options: list[str]) -> str:
        return self.choose.among(self.usable(options))

    @abstractmethod
    def subquery(self, kinds: list[str], outer: list[Column], one_row: bool) -> str: ...

    def value(self, kind: str, scope: Scope, depth: int = 2) -> str:
        return self.choose.part(kind, lambda: self._value(kind, scope, depth))

    def condition(self, scope: Scope, depth: int = 2) -> str:
        return self.choose.part("condition", lambda: self._condition(scope, depth))

    def constant(self, kind: str) -> str:
        if self.choose.one_in(12):
            return f"CAST(NULL AS {NULLS[kind]})"
        if kind == "scalar":
            return f"""CAST('{self.choose.among(["1", "1.0", "10", '"a"', "null"])}' AS JSON)"""
        text = self.choose.among(VALUES[kind])
        return f"CAST({text} AS {NULLS[kind]})" if kind in ("date", "datetime", "json") else text

    def _value(self, kind: str, scope: Scope, depth: int) -> str:
        form = self.choose.below(12) if depth else 0
        if form >= 11 and self._may_nest(scope):
            return f"({self.subquery([kind], scope.for_subquery(), one_row=True)})"
        if form >= 7:
            forms = CHOICE_FORMS if form == 10 else FORMS[kind]
            return self._filled(self.pick(forms), kind, scope, depth - 1)
        columns = scope.outer if self.choose.one_in(4) and scope.outer else scope.own
        fitting = [column for column in columns if column.kind == kind]
        if kind == "scalar" and not fitting:
            return f"JSON_EXTRACT({self.value('json', scope, 0)}, '$.n')"
        if self.choose.one_in(7) or not fitting:
            return self.constant(kind)
        return self.choose.among(fitting).sql

    def _condition(self, scope: Scope, depth: int) -> str:
        form, kind = self.choose.below(12) if depth else 0, self.pick(KINDS)
        if form >= 10 and self._may_nest(scope):
            return self._subquery_test(kind, scope)
        if form == 9 and self.choose.one_in(5):
            # MySQL assumes that a row comparison has no NULL among its four values, so spell it
            # out.
            a, b, c, d = (self.value("int", scope, 0) for _ in range(4))
            return either(f"(({a}, {b}) < ({c}, {d}))", f"({a} < {c} OR {a} = {c} AND {b} < {d})")
        if form == 9 and kind not in ("json", "scalar"):
            return f"({self._filled(self.choose.among(ORDERED_FORMS), kind, scope, depth - 1)})"
        if form >= 5:
            return f"({self._filled(self.pick(CONDITION_FORMS), kind, scope, depth - 1)})"
        other = self.choose.among(NUMBERS) if kind in NUMBERS and self.choose.one_in(4) else kind
        operator = self.choose.among(["=", "<>"] if kind == "json" else COMPARISONS)
        below = max(depth - 1, 0)
        sides = [self.value(kind, scope, below), self.value(other, scope, below)]
        if self.choose.one_in(3):
            sides[self.choose.below(2)] = self.constant(kind)
        return f"({sides[0]} {operator} {sides[1]})"

    def _subquery_test(self, kind: str, scope: Scope) -> str:
        form, negation = self.choose.below(6), self.choose.among(["", "NOT "])
        kinds = ["int" if kind in ("json", "scalar") else kind, *(["int"] if form == 4 else [])]
        rows = self.subquery(kinds, scope.for_subquery(), one_row=False)
        if form < 2:
            return f"({negation}EXISTS ({rows}))"
        values = ", ".join(self.value(it, scope, 1) for it in kinds)
        if form < 5:
            return f"(({values}) {negation}IN ({rows}))"
        operator, quantifier = self.choose.among(COMPARISONS), self.choose.among(["ANY", "ALL"])
        return f"({values} {operator} {quantifier} ({rows}))"

    def _may_nest(self, scope: Scope) -> bool:
        return scope.has_subqueries and self.queries_left > 0

    def _filled(self, form: str, same: str, scope: Scope, depth: int) -> str:
        def fill(blank: re.Match[str]) -> str:
            if blank[1] == "condition":
                return self.condition(scope, depth)
            if blank[1] == "constant":
                return self.constant(same)
            return self.value(same if blank[1] == "same" else blank[1], scope, depth)

        return re.sub(r"\{(\w+)\}", fill, form)
