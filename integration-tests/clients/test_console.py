"""The web console, in headless Chromium."""

import shutil
from typing import ClassVar

from harness import HOST, PASSWORD, TIMEOUT_SECONDS, DatabaseTest, server
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

MARKUP = '<img src=x onerror="alert(1)">&amp;'
NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


class Console(DatabaseTest):
    browser: ClassVar[Browser]

    @classmethod
    def setUpClass(cls) -> None:
        chromium = cls.enterClassContext(sync_playwright()).chromium
        cls.browser = chromium.launch(
            executable_path=shutil.which("chromium"), args=NO_BACKGROUND_TRAFFIC
        )
        expect.set_options(timeout=TIMEOUT_SECONDS * 1000)

    def setUp(self) -> None:
        super().setUp()
        self.url = f"http://{HOST}:{server().http}/"
        self.addCleanup(self.query, f"DROP DATABASE {self.database}")
        self.create()

    def open(self, user: str, password: str, status: int = 200) -> Page:
        login = self.browser.new_context(http_credentials={"username": user, "password": password})
        page = self.enterContext(login).new_page()
        self.requested: list[str] = []
        self.complaints: list[str] = []
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(error.message))
        response = page.goto(self.url)
        self.assertEqual(response and response.status, status)
        return page

    def cells(self, page: Page, section: str, name: str) -> Locator:
        return page.locator(f"#{section} tr", has_text=name).locator("td")

    def left_edge(self, page: Page, name: str) -> float:
        boxes = page.locator("#pipelines .box", has_text=self.database)
        box = boxes.filter(has=page.get_by_text(name, exact=True)).bounding_box()
        assert box is not None, name
        return box["x"]

    def test_shows_a_pipeline_as_text_and_keeps_current(self) -> None:
        self.query(
            f"CREATE TABLE `{MARKUP}` (id BIGINT, n INT) UNIQUE KEY (id) COMMENT '{MARKUP}'"
            ' PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",'
            ' "binlog.need_historical_value" = "true")'
        )
        self.query(f"CREATE STREAM `{MARKUP}s` ON TABLE `{MARKUP}` COMMENT '{MARKUP}'")
        self.query(
            f"CREATE JOB `{MARKUP}j` ON STREAM changes COMMENT '{MARKUP}' DO"
            f" INSERT INTO `{MARKUP}` SELECT id, status FROM changes"
        )
        self.query(f"CREATE MATERIALIZED VIEW `{MARKUP}v` AS SELECT SUM(n) AS n FROM `{MARKUP}`")
        page = self.open("root", PASSWORD)
        expect(self.cells(page, "views", f"{MARKUP}v").nth(1)).to_have_text("running")
        self.assertLess(self.left_edge(page, MARKUP), self.left_edge(page, f"{MARKUP}v"))
        expect(page.locator("#nodes tr", has_text="frontend")).to_contain_text("leader")
        expect(page.locator("#nodes tr", has_text="backend")).to_contain_text("up")
        flow = ["orders", "changes", f"{MARKUP}j", MARKUP, f"{MARKUP}s"]
        edges = [self.left_edge(page, name) for name in flow]
        self.assertEqual(edges, sorted(set(edges)))

        # The job cannot write these as numbers, so they stay in the stream.
        self.query("INSERT INTO orders (id, status) VALUES (1, '<b>new</b>'), (2, '<b>new</b>')")
        stream = self.cells(page, "streams", f"{self.database}.changes")
        expect(stream.nth(4)).to_have_text("2")
        expect(stream.nth(6).locator("polyline")).to_be_attached()
        expect(stream.nth(6)).to_contain_text("peak 2")
        expect(self.cells(page, "jobs", MARKUP).last).to_contain_text("<b>new</b>")
        table = self.cells(page, "tables", f"{self.database}.orders")
        expect(table.nth(3)).to_have_text("2")
        for size in table.all_inner_texts()[4:]:
            self.assertRegex(size, r"^[1-9][\d.]* (B|KiB)$")

        for section in ["streams", "jobs", "tables"]:
            expect(page.locator(f"#{section}").get_by_text(MARKUP, exact=True).last).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)
        self.assertEqual([url for url in self.requested if not url.startswith(self.url)], [])
        self.assertEqual(self.complaints, [])

    def test_draws_a_cycle(self) -> None:
        self.query("CREATE JOB echo ON STREAM changes DO INSERT INTO orders SELECT * FROM changes")
        page = self.open("root", PASSWORD)
        edges = [self.left_edge(page, name) for name in ["orders", "changes", "echo"]]
        self.assertEqual(edges, sorted(set(edges)))

    def test_shows_an_account_only_what_it_may_see(self) -> None:
        self.query(
            "CREATE JOB private ON STREAM changes DO INSERT INTO audit (id) SELECT id FROM changes"
        )
        self.query("CREATE USER viewer IDENTIFIED BY 'pä55'")
        self.query("GRANT SELECT_PRIV ON audit TO viewer")
        page = self.open("viewer", "pä55")
        expect(page.locator("#tables td b")).to_have_text(["audit"])
        for hidden in ["orders", "changes", "private", "Nodes", "Backends"]:
            self.assertNotIn(hidden, page.content())

        self.query("DROP USER viewer")
        self.assertEqual(page.request.get(self.url).status, 401)

    def test_refuses_a_wrong_password(self) -> None:
        page = self.open("root", "a guess", status=401)
        self.assertNotIn(self.database, page.content())
