"""Extracts the code from docs/recipes.md and runs it unchanged."""

import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from harness import HOST, PASSWORD, TIMEOUT_SECONDS, TOOLS, DatabaseTest, wait_until

PAGE = Path("../../docs/recipes.md").read_text()
CHANGES = [
    "INSERT INTO orders VALUES (3, 'cy', 30), (4, 'ann', 40)",
    "UPDATE orders SET amount = 11 WHERE id = 1",
    "UPDATE orders SET customer = 'cy' WHERE id = 2",
    "DELETE FROM orders WHERE id = 1",
    "INSERT INTO orders VALUES (1, 'di', 12)",
    "DELETE FROM orders WHERE id = 4",
    "INSERT OVERWRITE TABLE orders VALUES (1, 'di', 12), (2, 'bo', 21), (5, 'cy', 50)",
]
SUMS = "SELECT customer, SUM(amount), COUNT(*) FROM orders GROUP BY customer"


def code(heading: str, language: str = "sql") -> str:
    section = PAGE.split(f"# {heading}\n")[1].split("\n## ")[0]
    [block] = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    return str(block)


class Recipes(DatabaseTest):
    def setUp(self) -> None:
        super().setUp()
        # Dropping the database drops its jobs, which frees their names for the next test.
        self.addCleanup(self.query, f"DROP DATABASE {self.database}")
        self.paste(code("Recipes"))
        self.query("INSERT INTO orders VALUES (1, 'ann', 10), (2, 'bo', 20)")

    def paste(self, sql: str) -> None:
        login = [f"--host={HOST}", f"--port={self.port}", "--user=root", f"--password={PASSWORD}"]
        self.output_of(TOOLS / "mysql/bin/mysql", "--no-defaults", *login, self.database, given=sql)

    def catch_up(self) -> None:
        backlog = "SELECT SUM(PENDING_RECORDS) FROM information_schema.table_stream_consumption"
        wait_until(lambda: self.query(f"{backlog} WHERE DB_NAME = DATABASE()") == [(0,)])

    def change(self, job: str) -> None:
        """Gives the job one change by itself, and then the others in one batch."""
        self.catch_up()
        self.query(CHANGES[0])
        self.catch_up()
        for statement in [f"PAUSE JOB {job}", *CHANGES[1:], f"RESUME JOB {job}"]:
            self.query(statement)
        self.catch_up()

    def test_mirror(self) -> None:
        self.paste(code("Mirror a table"))
        self.change("keep_mirror")
        self.assertCountEqual(
            self.query("SELECT * FROM mirror"), self.query("SELECT * FROM orders")
        )
        self.query("TRUNCATE TABLE orders")
        self.catch_up()
        self.assertCountEqual(self.query("SELECT * FROM mirror"), [])

    def test_sum(self) -> None:
        self.paste(code("Keep a sum per customer"))
        for statement in CHANGES:
            self.query(statement)
            self.assertCountEqual(self.query("SELECT * FROM totals"), self.query(SUMS))

    def test_notices(self) -> None:
        self.paste(code("Log the customers who pass a limit"))
        for statement in CHANGES:
            self.query(statement)
            wait_until(lambda: not self.query("SELECT * FROM crossings"))
        self.assertCountEqual(self.query("SELECT customer FROM notices"), [("ann",), ("cy",)])

    def test_history(self) -> None:
        self.paste(code("Keep a type-2 history"))
        self.change("keep_history")
        commits = self.query("SELECT DISTINCT __DORIS_BINLOG_TSO__ FROM binlog('table' = 'orders')")
        self.assertEqual(len(commits), 1 + len(CHANGES))
        for (tso,) in commits:
            valid = f"valid_from <= {tso} AND (valid_to IS NULL OR {tso} < valid_to)"
            self.assertCountEqual(
                self.query(f"SELECT id, customer, amount FROM history WHERE {valid}"),
                self.query(f"SELECT * FROM orders FOR VERSION AS OF {tso}"),
            )

    def test_feed(self) -> None:
        received: queue.Queue[list[dict[str, object]]] = queue.Queue()
        statuses = iter([500])

        class Service(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response_only(next(statuses, 204))
                self.end_headers()

        service = self.enterContext(HTTPServer((HOST, 0), Service))
        threading.Thread(target=service.serve_forever).start()
        self.addCleanup(service.shutdown)
        self.paste(code("Feed an outside service"))
        script = code("Feed an outside service", "python").replace("9030", str(self.port))
        command = [
            sys.executable,
            "-c",
            script,
            self.database,
            f"http://{HOST}:{service.server_port}",
        ]
        environment = {**os.environ, "FRESHET_PASSWORD": PASSWORD, "no_proxy": HOST}

        self.query(CHANGES[0])
        refused = subprocess.run(
            command, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS, check=False
        )
        self.assertIn(b"HTTP Error 500", refused.stderr)
        feeder = self.enterContext(subprocess.Popen(command, env=environment))
        self.addCleanup(feeder.kill)
        first, again = (received.get(timeout=TIMEOUT_SECONDS) for _ in range(2))
        self.assertEqual(first, again)
        self.assertEqual([change["id"] for change in first], [3, 4])
        self.query(CHANGES[1])
        update = [(it["kind"], it["amount"]) for it in received.get(timeout=TIMEOUT_SECONDS)]
        self.assertEqual(update, [("UPDATE_BEFORE", "10.00"), ("UPDATE_AFTER", "11.00")])
        self.query("INSERT OVERWRITE TABLE orders SELECT * FROM orders WHERE id <> 3")
        reload = [(it["kind"], it["id"]) for it in received.get(timeout=TIMEOUT_SECONDS)]
        self.assertEqual(reload, [("DELETE", 3)])
        self.catch_up()

    def test_replay(self) -> None:
        self.paste(code("Mirror a table"))
        [(deployed,)] = self.query("SELECT CAST(NOW(3) AS CHAR)")
        time.sleep(0.002)
        self.change("keep_mirror")
        self.query("UPDATE mirror SET amount = amount * 2")
        replay = code("Replay after a bad deployment")
        self.paste(replay.replace("2026-01-05 06:00:00", str(deployed)))
        self.catch_up()
        self.assertCountEqual(
            self.query("SELECT * FROM mirror"), self.query("SELECT * FROM orders")
        )
