"""The page, in a real browser."""

import os
import shutil

import numpy as np
import pytest

from logifold import Society
from logifold.cli import main
from tests.report.helpers import ODD, evaluation_of, odd_evaluation

FLAGS = ["--no-first-run"] + [
    f"--disable-{feature}" for feature in ("gpu", "quic", "background-networking", "component-update", "sync")
]
#: Finds text that lies on other text, or leaves its card without being in a table that scrolls.
FAULTS = """() => {
  const faults = [];
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  for (const card of document.querySelectorAll("header, .card")) {
    const frame = card.getBoundingClientRect(), seen = [], range = document.createRange();
    const walker = document.createTreeWalker(card, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      const parent = node.parentElement;
      if (!node.data.trim() || !parent.checkVisibility() || parent.closest("title")) continue;
      range.selectNode(node);
      for (const box of range.getClientRects()) {
        const outside = Math.max(frame.left - box.left, box.right - frame.right, box.bottom - frame.bottom);
        if (outside > 1 && !parent.closest(".scroll")) faults.push(`${node.data} is cut off`);
        for (const [other, near] of seen) {
          const across = Math.min(box.right, near.right) - Math.max(box.left, near.left);
          const down = Math.min(box.bottom, near.bottom) - Math.max(box.top, near.top);
          if (other !== node && across > 1 && down > 1) faults.push(`${node.data} lies on ${other.data}`);
        }
        seen.push([node, box]);
      }
    }
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, checks what every page must satisfy at each width, and returns it."""
    tab, complaints, requests = browser.new_page(), [], []
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("request", lambda request: requests.append(request.url))

    def visit(html):
        (tmp_path / "report.html").write_text(html)
        tab.goto((tmp_path / "report.html").as_uri())
        for width in (360, 960, 1280):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate(FAULTS) == []
        assert complaints == []
        assert [url for url in requests if not url.startswith("data:")] == [tab.url]
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for plot in tab.locator(".frame > svg").all():
            assert min(plot.bounding_box()["width"], plot.bounding_box()["height"]) > 200
            assert plot.locator("g.c0").bounding_box()["width"] > 20
        return tab

    yield visit
    tab.close()


def drawn(tab):
    return set(tab.locator(".card").evaluate_all("cards => cards.map(card => card.dataset.view)"))


def test_every_view_is_drawn_and_names_stay_text(visit, tmp_path):
    evaluation = odd_evaluation(accuracy=0.9)
    evaluation.society, evidence = Society(tmp_path / "society", ODD), evaluation.methods.evidence
    for name in ODD:
        evaluation.society.add(name, evidence.logits[name], kind="logits", val=evidence.labels)
    tab = visit(evaluation.html())
    assert drawn(tab) == set(evaluation.views()) and len(drawn(tab)) == 14
    assert tab.locator("script, img:not(.input), i:not(.key)").count() == 0
    assert tab.locator("img.input").count() == 12
    for view in ("contributions", "lineage"):
        assert all(name in tab.locator(f"[data-view={view}]").text_content() for name in ODD)


def test_the_check_of_overlaps_can_fail(browser):
    tab = browser.new_page()
    tab.set_content('<div class="card">one<p style="position:absolute;top:8px;margin:0">two</p></div>')
    assert tab.evaluate(FAULTS) == ["two lies on one"]
    tab.close()


def test_a_pool_without_test_labels_gets_a_page(visit, tmp_path, capsys):
    evaluation, logits = evaluation_of(["a", "b", "c"], {"one": None, "two": None})
    evidence, charts = evaluation.methods.evidence, []
    np.save(tmp_path / "labels.npy", evidence.labels)
    for name in logits:
        np.save(tmp_path / f"{name}.val.npy", evidence.logits[name])
        np.save(tmp_path / f"{name}.test.npy", logits[name])
        charts.append(f"{{name: {name}, kind: logits, val: {name}.val.npy, test: {name}.test.npy}}")
    (tmp_path / "pool.yaml").write_text(
        f"classes: [a, b, c]\nlabels: {{val: labels.npy}}\ncharts: [{', '.join(charts)}]"
    )
    assert main(["vote", str(tmp_path / "pool.yaml"), f"out={tmp_path / 'out'}"]) == 0
    tab = visit((tmp_path / "out" / "report.html").read_text())
    assert {"answers", "coverage", "reliability", "atlas", "growth", "confusion"} <= drawn(tab)
    assert "no labels" in tab.locator(".verdict").text_content()


@pytest.mark.parametrize(
    ("n_charts", "n_classes"),
    [
        (45, 3),
        (2, 120),
        pytest.param(500, 10, marks=pytest.mark.long),
        pytest.param(4, 1000, marks=pytest.mark.long),
    ],
)
def test_a_large_society_gets_a_small_page(visit, n_charts, n_classes):
    charts = {f"run {place % 7}/epoch-{place:03d}": None for place in range(n_charts)}
    html = evaluation_of([f"class {place}" for place in range(n_classes)], charts)[0].html()
    tab = visit(html)
    assert len(html) < 400_000
    assert tab.locator("img.overview").evaluate("image => [image.naturalHeight, image.naturalWidth]") == [
        n_charts,
        n_classes,
    ]
    assert tab.locator("[data-view=atlas] tbody tr").count() == min(n_charts, 40)


@pytest.mark.long
@pytest.mark.parametrize("pool", ["everything", "union_all", "sites"])
def test_the_real_pools_pages(visit, shared, tmp_path, pool):
    assert main(["vote", str(shared / "pools" / f"{pool}.yaml"), f"out={tmp_path}", "accuracy=0.95"]) == 0
    assert "promised: 95%" in visit((tmp_path / "report.html").read_text()).locator("body").text_content()


def test_a_notebook_shows_a_view_and_a_society(visit, tmp_path):
    evaluation = odd_evaluation()
    society, evidence = Society(tmp_path / "<b>", ODD), evaluation.methods.evidence
    assert "members: 0" in society._repr_html_()
    for name in ODD[:3]:
        society.add(name, evidence.logits[name], kind="logits", val=evidence.labels)
    society.set_active([ODD[1]], False)
    shown = society._repr_html_().replace("W" * 300, "W") + evaluation.views()["atlas"]._repr_html_()
    tab = visit(f'<!doctype html><meta charset="utf-8"><div style="overflow-x:auto">{shown}</div>')
    assert tab.locator("script, img").count() == 0
    cells = tab.locator("table").first.locator("tr").nth(2).locator("td").all_text_contents()
    assert (*cells[:2], cells[4].strip()) == ("$x$", "0 of 1", f"{evidence.accuracy('$x$'):.1%}")
    assert (
        tab.locator(".logifold .grid td.blue")
        .first.evaluate("cell => getComputedStyle(cell).backgroundColor")
        .startswith("rgba(29, 92, 184")
    )
