"""The report in a real browser, and the CSV as a spreadsheet reads it."""

import csv
import io
import itertools
import json
import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from edgemake.commands.sweep.compare import compare
from edgemake.commands.sweep.goal import Goal
from edgemake.commands.sweep.output import render_csv, write_results
from edgemake.commands.sweep.results import Choice, Point, Swept
from edgemake.errors import Problem
from edgemake.evaluate.grading import Answer
from edgemake.evaluate.metrics import KL, SIZE, SPEED, parse_constraint
from system import system_program

MARKUP = (
    "</script><script>document.body.id='ran'</script><!--",
    "<img src=absent onerror=\"document.body.id='ran'\"> &amp; @DATA@ \\1",
    "<a href='absent'><b>bold</b></a> é \u2028 🙂",
)


@pytest.fixture(scope="module")
def browser():
    programs = {name: system_program(name) for name in ("chromium", "chromedriver")}
    options = webdriver.ChromeOptions()
    options.binary_location = programs["chromium"]
    for flag in (
        "--headless=new",
        "--window-size=1400,1000",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        with webdriver.Chrome(options, webdriver.ChromeService(programs["chromedriver"])) as driver:
            driver.set_network_conditions(offline=True, latency=0, throughput=0)
            yield driver


@pytest.fixture
def show(browser):
    """Opens a report. Afterwards, it must have logged nothing and asked for no other file."""
    opened = []

    def show(folder):
        browser.get_log("performance")
        opened.append((folder / "report.html").as_uri())
        browser.get(opened[-1])
        WebDriverWait(browser, 120).until(lambda _: find("body[data-drawn]"))
        return find

    def find(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    yield show
    assert browser.get_log("browser") == []
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    assert [url for url in urls if url.startswith(("http", "ws", "file"))] == opened


def texts(elements):
    return [element.get_property("textContent") for element in elements]


def write(folder, names, *more):
    rows = zip(names, (100, 9, 20), (0.1, 0.5, 0.49), strict=True)
    points = [
        Point(
            number,
            {names[0]: name, "b": name},
            (),
            "built",
            metrics={SIZE.name: size, KL.name: kl, KL.error: 0.01, SPEED.name: 50},
            sha256=name,
            scored_on=name,
            prompt=name,
            sample=name,
            sensitivity={"embedding": 0.1, "layers.0": 0.2},
        )
        for number, (name, size, kl) in enumerate(rows, 1)
    ]
    problem = Problem(names[1])
    points.append(Point(4, {names[0]: "x", "b": "y"}, (), "failed", (problem,)))
    write_results(folder, Swept(names[0], (names[0], "b"), *compare(points, Goal(KL, ())), more))
    return folder


def test_a_real_report_draws_offline_with_no_console_error(swept, show):
    find = show(swept.out)
    for chart in ("#by-size", "#by-speed"):
        assert len(find(f"{chart} .scatterlayer .errorbar .yerror")) == 2
        drawn = find(f"{chart} .scatterlayer .point:not([style*='opacity: 0;'])")
        assert len(drawn) == 3  # and the chosen one's ring
    assert len(find("#by-speed .errorbar .xerror")) == 2
    assert len(find("#by-layer .barlayer .point")) == 5
    assert len(find("#points tbody tr")) == 4
    samples = [point["sample"] for point in swept.results["points"][:2]]
    assert sorted(texts(find("#samples .sample"))) == sorted(samples)


def test_the_table_sorts_by_value_and_marks_ties(show, tmp_path):
    find = show(write(tmp_path, "acb"))
    titles = texts(find("#points th"))

    def column(title):
        return texts(find(f"#points td:nth-child({titles.index(title) + 1})"))

    assert column("KL rank") == ["1", "=2", "=2", ""]
    assert column("Front") == ["*", "*", "", ""]
    assert len(find("#by-size .scatterlayer .js-line")) == 1
    for title, order in (("Size, MB", "2314"), ("Size, MB", "1324"), ("KL", "1324"), ("b", "1324")):
        find("#points th")[titles.index(title)].click()
        assert "".join(column("#")) == order


def test_a_wide_range_of_losses_is_labelled_in_whole_figures(show, tmp_path):
    points = [
        Point(at, {"a": at}, (), "built", metrics={SIZE.name: at, KL.name: kl}, sha256=str(at))
        for at, kl in enumerate((0.222, 0.009), 1)
    ]
    write_results(tmp_path, Swept("s", ("a",), *compare(points, Goal(KL, ()))))
    find = show(tmp_path)
    assert texts(find("#by-size .ytick text")) == ["0.01", "0.02", "0.05", "0.1", "0.2"]
    assert texts(find("#by-speed")) == ["This sweep measured no speed."]


def test_markup_in_a_name_or_a_generation_is_shown_as_text(show, browser, tmp_path):
    find = show(write(tmp_path, MARKUP, Problem(MARKUP[2], severity="warning")))
    assert texts(find("#name")) == [MARKUP[0]]
    assert texts(find("#points td:nth-child(3)"))[:3] == list(MARKUP)
    assert texts(find("#samples .sample")) == list(MARKUP)
    assert texts(find("#notes li")) == [MARKUP[2]]
    Select(find("#samples select")[0]).select_by_index(1)
    assert texts(find("#samples .sample"))[0] == MARKUP[1]
    legend = " ".join(texts(find("#by-size .infolayer text")))
    assert all(text in legend for text in (MARKUP[0], MARKUP[1], MARKUP[2].partition(" é")[0]))
    browser.execute_script("Plotly.Fx.hover('by-size', [{curveNumber: 1, pointNumber: 0}])")
    WebDriverWait(browser, 60).until(lambda _: find("#by-size .hovertext"))
    assert MARKUP[0] in texts(find("#by-size .hovertext"))[0]
    assert not find("#ran, img, b, a[href]") and len(find("script")) == 3


@given(st.text("=+-@\t\r\n \",;'a1é＝", max_size=6))
def test_no_cell_of_the_csv_is_a_formula_and_none_is_lost(text):
    point = Point(1, {f"{text}k": text, "n": -1}, (), "invalid", (Problem(text),))
    written = render_csv(Swept("s", (), (point,), Choice("kl", ())))
    titles, row = csv.reader(io.StringIO(written.removeprefix("\ufeff"), newline=""))
    assert len(titles) == len(row) and row[2] == "-1"
    assert row[1] in (text, f"'{text}")
    for cell in (titles[1], row[1], row[-1]):
        assert not cell.lstrip().startswith(("=", "+", "-", "@", "＝"))
        assert not cell.startswith(("\t", "\r"))


def with_examples(folder):
    """Eight points in a tight cluster, far from both limits. Point 2 loses an example."""
    lost = Answer(7, MARKUP[0], MARKUP[1], MARKUP[2], False, False, MARKUP[1], True)
    points = [
        Point(
            number,
            {"a": number},
            (),
            "built",
            metrics={SIZE.name: 90 + number / 2, KL.name: 0.5 - number / 20}
            | {"exact_match": 0.95, "float_exact_match": 1, "lost_examples": int(number == 2)},
            sha256=str(number),
            scored_text="254 tokens of held-out.txt",
            prompt=lost.prompt,
            sample=lost.answer,
            answers=(lost, replace(lost, prompt="Next?")),
            lost=(lost,) * (number == 2),
        )
        for number in range(1, 9)
    ]
    goal = Goal(SIZE, tuple(map(parse_constraint, ("exact_match>=0.5", "size_mb<=200", "kl<=2"))))
    write_results(folder, Swept("s", ("a",), *compare(points, goal)))
    return folder


def test_every_limit_is_a_line_inside_its_chart_and_no_labels_overlap(show, browser, tmp_path):
    find = show(with_examples(tmp_path))

    def boxes(selector):
        script = "return arguments[0].map((each) => each.getBoundingClientRect().toJSON())"
        return browser.execute_script(script, find(f"#by-size {selector}"))

    for quality, limit in (("Exact match", "exact_match>=0.5"), ("KL", "kl<=2")):
        Select(find("#quality")[0]).select_by_visible_text(quality)
        WebDriverWait(browser, 60).until(lambda _: find("#by-size .annotation"))
        assert {"size_mb<=200", limit} <= set(texts(find("#by-size .shape-label-text")))
        (area,), (upright, level, *_) = boxes(".nsewdrag"), boxes(".shapelayer path")
        assert area["left"] + 10 < upright["left"] < area["right"] - 10
        assert area["top"] + 10 < level["top"] < area["bottom"] - 10
        labels = boxes(".annotation-text")
        assert len(labels) >= 3
        for a, b in itertools.combinations(labels, 2):
            beside = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_the_report_lists_lost_examples_and_names_the_scored_text(show, tmp_path):
    find = show(with_examples(tmp_path))
    assert texts(find("#lost-examples td")) == ["7", *MARKUP]
    assert texts(find("#samples .prompt"))[:2] == [f"{MARKUP[0]}\n", "Next?\n"]
    assert "Text: 254 tokens of held-out.txt." in texts(find("#methods"))[0]
    Select(find("#lost select")[0]).select_by_index(0)
    assert not find("#lost-examples td") and not find("#ran, img")
