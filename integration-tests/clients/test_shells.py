"""The `mysql` and `mariadb` shells, and curl."""

import json
import signal
import subprocess

from harness import (
    CONSUME,
    CREATE,
    HOST,
    PASSWORD,
    TIMEOUT_SECONDS,
    TOOLS,
    DatabaseTest,
    server,
    wait_until,
)

JOB = rf"""
{";".join(CREATE)};
-- A comment by itself
INSERT INTO orders (id, status) VALUES (1, 'new'), (2, 'o\'b\\é');
SELECT id FROM changes ORDER BY id;
BEGIN; {CONSUME}; ROLLBACK;
BEGIN; {CONSUME}; COMMIT;
"""
ENDLESS = """SELECT MAX(number % 7) FROM numbers("number" = "1000000000000000")"""


class MySqlShell(DatabaseTest):
    program = str(TOOLS / "mysql/bin/mysql")

    def command(self, *flags: str) -> list[str]:
        login = [f"--host={HOST}", f"--port={self.port}", "--user=root", f"--password={PASSWORD}"]
        text = "--default-character-set=utf8mb4"
        return [self.program, "--no-defaults", *login, text, *flags, self.database]

    def test_job(self) -> None:
        self.assertEqual(self.output_of(*self.command(), given=JOB), "id\n1\n2\n")
        self.assert_job_done()

    def test_status_and_use(self) -> None:
        shown = self.output_of(
            *self.command("--loose-commands"), given="use information_schema\nstatus\n"
        )
        self.assertRegex(shown, r"Current database:\s+information_schema")
        self.assertRegex(shown, r"Server characterset:\s+utf8mb4")
        self.assertRegex(shown, r"Threads: \d+")

    def test_ctrl_c_stops_the_query(self) -> None:
        def is_running() -> bool:
            return any(ENDLESS in row for row in self.query("SHOW PROCESSLIST"))

        command = self.command(f"--execute={ENDLESS}")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as shell:
            try:
                wait_until(is_running)
                shell.send_signal(signal.SIGINT)
                self.assertIn(b"ERROR 1317", shell.communicate(timeout=TIMEOUT_SECONDS)[0])
            finally:
                shell.kill()
        self.assertFalse(is_running())


class MariaDbShell(MySqlShell):
    program = "mariadb"


class Curl(DatabaseTest):
    def test_job(self) -> None:
        self.create()
        url = f"http://{HOST}:{server().http}/api/{self.database}/orders/_stream_load"
        flags = ["--silent", "--show-error", "--noproxy", HOST, "--location-trusted"]
        upload = ["--user", f"root:{PASSWORD}", "--header", "label: day1", "--upload-file", "-"]
        rows = "1\tnew\t\\N\t\\N\n2\to'b\\é\t\\N\t\\N\n"
        for status in ["Success", "Label Already Exists"]:
            reply = self.output_of("curl", *flags, *upload, url, given=rows)
            self.assertEqual(json.loads(reply)["Status"], status, reply)
        self.assertEqual(self.query("SELECT id FROM changes ORDER BY id"), [(1,), (2,)])
        for statement in ["BEGIN", CONSUME, "ROLLBACK", "BEGIN", CONSUME, "COMMIT"]:
            self.query(statement)
        self.assert_job_done()
