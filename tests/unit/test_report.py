"""The report of a simulated fleet, in headless Chromium and as CSV."""

import csv
import io
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from batchyard.survey.gather import Fleet
from batchyard.survey.page import page
from batchyard.survey.sheet import as_csv
from simulated.fleet import fleet
from survey import here

HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "$x^2$ {{ 7 * 7 }} </svg><!-- 漢 \x1b",
    "=1+1",
    " @SUM(1)",
    "a;-2+3",
]
QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


@pytest.fixture(scope="module")
def large():
    made = fleet(here(), 7000, 60)
    for row, text in zip(made.rows, HOSTILE, strict=False):
        row.reading.results["cpu"]["model"] = row.score.model = text
        row.reading.results["own"] = {text: text, "said": text}
        row.reading.failures["broken"] = text
    made.notes += HOSTILE
    return made


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser")
    flags = ["headless", "window-size=1400,1000", "host-resolver-rules=MAP * ~NOTFOUND", "no-proxy-server"]
    for flag in (*flags, *QUIET.split(), *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
            yield driver


class Page:
    def __init__(self, browser, folder, made):
        (file := folder / "report.html").write_text(page(made))
        browser.get(file.as_uri())
        self.browser, self.table = browser, browser.find_element("css selector", "[data-table=nodes]")

    def part(self, selector):
        return self.table.find_element("css selector", selector)

    def column(self, name):
        ask = "return [...arguments[0].querySelectorAll('tr')].map(r => [...r.children].map(c => c.textContent))"
        head, *rows = self.browser.execute_script(ask, self.table)
        return [row[head.index(name)] for row in rows]

    def count(self, text):
        self.part("input").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, text)
        return self.part(".count").text.rpartition(" ")[2]

    def sort(self, name):
        button = self.table.find_element("xpath", f".//th/button[.='{name}']")
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        button.click()


@pytest.fixture(scope="module")
def shown(browser, large, tmp_path_factory):
    return Page(browser, tmp_path_factory.mktemp("report"), large)


def test_the_page_fetches_nothing_and_nodes_text_stays_text(shown):
    browser = shown.browser
    assert browser.get_log("browser") == [] and browser.title.startswith("Fleet report")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.execute_script("return [document.scripts.length, document.images.length]") == [2, 0]
    assert shown.column("cpu.model")[: len(HOSTILE)] == HOSTILE
    labels = browser.execute_script("return [...document.querySelectorAll('svg text')].map(e => e.textContent)")
    assert {"=1+1", "DB12 for each core", "MB/s"} <= set(labels) and any("$x^2$" in label for label in labels)


def test_the_table_filters_sorts_turns_and_takes_more_columns(shown, large):
    def having(test):
        return f"{sum(bool(test(row, row.properties)) for row in large.rows):,}"

    assert shown.count("") == "7,000" and shown.count("no-such-thing") == "matches"
    assert shown.count("SITE-07 health=down") == having(lambda row, _: (row.site, row.health) == ("site-07", "down"))
    assert shown.count("cpu.cores>=80") == having(lambda _, own: own["cpu.cores"] >= 80)
    assert shown.count('cpu.model:"xeon(r) gold"') == having(lambda _, own: "Gold" in own["cpu.model"])
    shown.count("")
    shown.sort("cpu.cores")
    assert set(shown.column("cpu.cores")) == {"24"}
    shown.sort("db12")
    shown.sort("db12")
    shown.part(".next").click()
    best = sorted((row.fields["db12"] for row in large.rows), reverse=True)
    assert list(map(float, shown.column("db12"))) == best[25:50]
    Select(shown.part("select")).select_by_visible_text("kernel.cgroup")
    assert len(shown.column("kernel.cgroup")) == 25


def test_a_spreadsheet_gets_every_node_and_no_formula(large):
    head, *rows = csv.reader(io.StringIO(as_csv(large.rows)))
    models = [row[head.index("cpu.model")] for row in rows]
    assert len(rows) == 7000 and models[: len(HOSTILE)] == [
        *HOSTILE[:2],
        HOSTILE[2].replace("\x1b", r"\x1b"),
        "'=1+1",
        "' @SUM(1)",
        "a;'-2+3",
    ]
    assert min(float(row[head.index("clock.offset")]) for row in rows) < 0


def test_outliers_name_what_was_planted(large):
    found = {(each.site, each.node, each.property) for each in large.outliers}
    for row in large.rows:
        assert ((row.site, row.name, "kernel.release") in found) == ("284" in row.properties["kernel.release"])
        assert ((row.site, row.name, "clock.offset") in found) == (abs(row.properties["clock.offset"]) > 1)


def test_a_fleet_of_nothing_has_a_page_too(browser, tmp_path):
    assert Page(browser, tmp_path, Fleet()).count("") == "matches" and browser.get_log("browser") == []
