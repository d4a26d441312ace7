"""SQLAlchemy on PyMySQL, and pandas on top of it."""

import warnings

import pandas as pd
import sqlalchemy as sa
from harness import CONSUME, CREATE, HOST, PASSWORD, DatabaseTest


class SqlAlchemy(DatabaseTest):
    def setUp(self) -> None:
        super().setUp()
        # Reflection only warns when it cannot parse something, so make warnings errors.
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error", sa.exc.SAWarning)
        url = sa.URL.create("mysql+pymysql", "root", PASSWORD, HOST, self.port, self.database)
        self.engine = sa.create_engine(url)
        self.addCleanup(self.engine.dispose)

    def test_job(self) -> None:
        with self.engine.begin() as connection:
            for statement in CREATE:
                connection.exec_driver_sql(statement)
        orders = pd.DataFrame({"id": [1, 2], "status": ["new", "o'b\\é"]})
        orders.to_sql("orders", self.engine, if_exists="append", index=False)
        changes = pd.read_sql("SELECT id, status FROM changes ORDER BY id", self.engine)
        pd.testing.assert_frame_equal(changes, orders)
        with self.engine.connect() as connection:
            for end in [connection.rollback, connection.commit]:
                self.assertEqual(connection.exec_driver_sql(CONSUME).rowcount, 2)
                end()
        self.assert_job_done()

    def test_reflection(self) -> None:
        self.create()
        self.query("CREATE VIEW open AS SELECT id FROM orders")
        inspector = sa.inspect(self.engine)
        self.assertIn(self.database, inspector.get_schema_names())
        self.assertEqual(inspector.get_view_names(), ["open"])
        self.assertFalse(inspector.has_table("ghosts"))
        metadata = sa.MetaData()
        metadata.reflect(self.engine, views=True)
        self.assertEqual(sorted(metadata.tables), ["audit", "open", "orders"])
        self.assertEqual(metadata.tables["open"].columns.keys(), ["id"])
        orders = metadata.tables["orders"]
        self.assertEqual(
            [(column.name, str(column.type), column.nullable) for column in orders.columns],
            [
                ("id", "BIGINT", False),
                ("status", "VARCHAR(16)", True),
                ("total", "DECIMAL(10, 2)", True),
                ("placed", "DATETIME", True),
            ],
        )
        self.assertEqual(str(orders.c.status.server_default.arg), "'new'")
        self.assertEqual(orders.c.status.comment, "Where it is")
        self.assertEqual(orders.comment, "What was bought")

    def test_a_frame_survives_a_round_trip(self) -> None:
        frame = pd.DataFrame(
            {
                "count": [1, -(2**62)],
                "name": ["é", None],
                "ratio": [0.1, 1e300],
                "flag": [True, False],
                "moment": pd.to_datetime(["2026-01-02 03:04:05", None]),
            }
        )
        for _ in range(2):
            frame.to_sql("frame", self.engine, if_exists="replace")
        read = pd.read_sql("frame", self.engine, index_col="index").sort_index()
        pd.testing.assert_frame_equal(read, frame, check_names=False, check_index_type=False)
