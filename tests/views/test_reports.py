import csv
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import benchmark_lib as bl
from benchmark_lib.data.metrics import SpeedRecord

FIXTURES = Path(__file__).parents[1] / "fixtures"
NASTY = "=1+1 | <script>x</script> [a](b) ![c](d) **e** _f_ `g` $\\h$ &amp;\n# i ~~j~~"


def nasty(kind):
    """A saved file's contents, with the user's text wherever it can go."""
    found = bl.load(FIXTURES / f"{kind}.v1.json")

    def spoil(result):
        failed = SpeedRecord(status="failed", reason=NASTY)
        environment = result.environment | {"cpu": NASTY}
        return replace(result, name=NASTY, speed=result.speed | {"cuda": failed}, environment=environment)

    if kind == "sweep":
        return replace(found, results=[replace(spoil(r), point=r.point | {NASTY: NASTY}) for r in found.results])
    if kind == "comparison":
        fields = {name: getattr(found, name) for name in ("results", "speedups", "agreement", "scores")}
        fields["results"]["int8"] = spoil(found.results["int8"])
        renamed = {name: {NASTY if k == "int8" else k: v for k, v in table.items()} for name, table in fields.items()}
        return replace(found, **renamed)
    return spoil(found)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(params=["result", "comparison", "sweep"])
def found(request):
    return nasty(request.param)


def test_markdown_keeps_text_as_text_and_tables_whole(found):
    page = Page(MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"]).render(found.to_markdown()))
    assert NASTY.replace("\n", " ") in page.text
    assert set(page.tags) <= {"h3", "p", "table", "thead", "tbody", "tr", "th", "td", "ul", "li", "strong"}
    assert page.tags.count("td") == sum(len(row) for table in found._report().tables for row in table.rows)


def test_the_page_is_self_contained(found, tmp_path):
    found.to_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.links and all(link.startswith("data:image/png;base64,") for link in page.links)
    assert "script" not in page.tags and NASTY in page.text and "cudnn.benchmark" in page.text


def test_csv_holds_no_formula(found, tmp_path):
    found.to_csv(tmp_path / "table.csv")
    with open(tmp_path / "table.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    cells = [cell for row in rows for cell in row]
    assert f"'{NASTY}" in cells and not any(cell.startswith(("=", "@", "+")) for cell in cells)
    assert len(rows) == 1 + len(found.to_dataframe()) and len(set(map(len, rows))) == 1


def test_the_github_feed_has_no_missing_figure_and_no_rate(found, tmp_path):
    with pytest.warns(bl.BenchmarkWarning, match="speed_cuda"):
        found.to_github_benchmark(tmp_path / "feed.json")
    entries = json.loads((tmp_path / "feed.json").read_text(), parse_constant=pytest.fail)
    assert any(entry["name"].endswith("speed_cpu_p50_ms") and entry["unit"] == "ms" for entry in entries)
    assert not any("cuda" in e["name"] or "per_s" in e["name"] or e["value"] is None for e in entries)
