"""Small tables whose values collide often: NULLs, equal rows, and one value written two ways."""

from dataclasses import dataclass
from random import Random

VALUES = {
    "int": ["1", "0", "2", "3", "-1", "5", "10"],
    "decimal": ["1.00", "0.00", "2.50", "-1.25", "3.00", "10.75"],
    # Sums of these are exact in any order.
    "double": ["1e0", "0e0", "-0e0", "-0.25e0", "2.5e0", "3e0"],
    "text": ["'a'", "''", "'b'", "'ab'", "'B'", "'a '", "'é'", "'a%'"],
    "date": ["'2024-01-31'", "'2024-02-29'", "'2024-03-01'", "'2023-12-31'"],
    "datetime": ["'2024-01-31 00:00:00'", "'2024-02-29 23:59:59'", "'2024-03-01 12:30:00'"],
    "json": [
        """'{"n": 1, "s": "a", "l": [1, 2]}'""",
        """'{"n": 1.0, "s": "b"}'""",
        """'{"n": 10, "s": "a", "l": []}'""",
        """'{"n": 9, "s": "ab", "l": [2, [1]]}'""",
        """'{"n": -2.5, "l": [1, 2.0]}'""",
        """'{"n": "1", "s": ""}'""",
        """'{"n": null}'""",
        """'{"n": true}'""",
        """'{"n": 7300000000000000001}'""",
        "'{}'",
    ],
}

# Each column's name, SQL type and kind of value.
COLUMNS = [
    ("id", "INT NOT NULL", "int"),
    ("a", "INT", "int"),
    ("b", "BIGINT", "int"),
    ("c", "TINYINT NOT NULL", "int"),
    ("m", "DECIMAL(8, 2)", "decimal"),
    ("f", "DOUBLE", "double"),
    ("s", "VARCHAR(200)", "text"),
    ("d", "DATE", "date"),
    ("ts", "DATETIME", "datetime"),
    ("j", "JSON", "json"),
]
READ = ["t0", "t1", "t2"]
# Writes go to a table of their own, since MySQL does not let a subquery read the written table.
WRITTEN = "w"
ROWS_MAX = 9
# The number of columns in each of a table's indexes.
INDEX_SIZES = [[], [1], [1, 2], [1, 1, 1, 2, 3]]

PARTITIONS = (
    "PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (2), "
    "PARTITION middle VALUES LESS THAN (5), PARTITION high VALUES LESS THAN MAXVALUE)"
)


@dataclass(frozen=True)
class Table:
    name: str
    # Freshet's key, partition and bucket clauses. They change where rows are kept, but no answer.
    layout: str
    rows: tuple[str, ...]
    # The columns of each of Freshet's indexes, which change no answer either.
    indexes: tuple[str, ...] = ()

    def statements(self, with_layout: bool) -> list[str]:
        columns = ", ".join(f"{name} {declared}" for name, declared, _ in COLUMNS)
        if with_layout:
            columns += "".join(f", INDEX ({index})" for index in self.indexes)
        create = f"CREATE TABLE {self.name} ({columns}) {self.layout if with_layout else ''}"
        insert = f"INSERT INTO {self.name} VALUES {', '.join(self.rows)}"
        return [create.strip(), insert] if self.rows else [create.strip()]


def random_table(name: str, random: Random) -> Table:
    key = random.choice(["", "DUPLICATE KEY (id)", "UNIQUE KEY (id)"])
    if name == WRITTEN:
        key = "UNIQUE KEY (id)"
    partitions = PARTITIONS if key and random.random() < 0.3 else ""
    buckets = f"DISTRIBUTED BY HASH(id) BUCKETS {random.choice([1, 2, 3, 5])}"
    rows: list[str] = []
    for number in range(random.choice([0, 1, *range(3, ROWS_MAX + 1), *range(5, ROWS_MAX + 1)])):
        if rows and not key.startswith("UNIQUE") and random.random() < 0.2:
            rows.append(random.choice(rows))
            continue
        values = [
            "NULL"
            if "NOT NULL" not in declared and random.random() < 0.25
            else random.choice(VALUES[kind])
            for _, declared, kind in COLUMNS[1:]
        ]
        rows.append(f"({number}, {', '.join(values)})")
    indexed = [column for column, _, kind in COLUMNS if kind != "json"]
    indexes = [", ".join(random.sample(indexed, size)) for size in random.choice(INDEX_SIZES)]
    layout = " ".join(filter(None, [key, partitions, buckets]))
    return Table(name, layout, tuple(rows), tuple(indexes))
