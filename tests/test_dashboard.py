"""The report, as text and in Chromium."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxdist as jd
from jaxdist.checkpoint.history import encode
from jaxdist.cli.main import app
from tests.helpers import examples, loss, trainer_for

HOSTILE = "<script>window.hit=1<\\script><img src=x onerror='window.hit=1'>\"é漢&amp;"
METRIC = HOSTILE.replace("\\", "/") + "<!--<a href='x'>"
SECTIONS = ["Performance", "Resources", "Communication", "Health", "Convergence", "Efficiency"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def function(params, batch, key):
        return jd.Output(value := loss(params, batch), metrics={METRIC: 2 * value})

    folders = [tmp_path_factory.mktemp("runs") / name for name in (HOSTILE, "exact")]
    for folder, compressor in zip(folders, (jd.PowerSGD(1), None), strict=True):
        settings = {"local_group_size": 2, "batch_size": 8, "epochs": 2, "output_dir": folder}
        trainer_for(function, gradient_compression=compressor, **settings).fit(
            examples(56), examples(8)
        )
    return folders


def figures(page):
    return json.loads(re.search(r'id="figures">(.*?)</script>', page)[1])


def own_text(page):
    return page.partition('<script type="application/json"')[0]


def test_fit_writes_the_six_sections_and_says_what_it_did_not_measure(runs):
    page = (runs[0] / "report.html").read_text()
    assert re.findall(r"<h2[^>]*>(\w+)", own_text(page)) == ["Recommendations", *SECTIONS]
    assert re.search(r"Lowest utilization</dt><dd[^>]*>not measured", page)
    (heat,) = [t for f in figures(page) for t in f["data"] if t["type"] == "heatmap"]
    assert sorted(zip(heat["y"], heat["x"], strict=True)) == [(0, 1), (1, 0)]
    assert "modelled" in own_text(page) and "PowerSGD(rank=1)" in page


def test_several_runs_are_overlaid_by_the_command(runs, tmp_path):
    result = CliRunner().invoke(app, ["report", *map(str, runs), "-o", str(tmp_path / "a.html")])
    assert result.exit_code == 0, result.output
    for figure, field in zip(
        figures((tmp_path / "a.html").read_text()), ("step", "seconds", "wire_bytes"), strict=False
    ):
        for trace, folder in zip(figure["data"], runs, strict=True):
            rows = jd.read_history(folder)
            assert trace["y"] == pytest.approx([row["loss"] for row in rows], rel=1e-5)
            scale = 1e-6 if field == "wire_bytes" else 1
            assert trace["x"] == pytest.approx([row[field] * scale for row in rows])
    missing = CliRunner().invoke(app, ["report", str(tmp_path / "nothing")])
    assert missing.exit_code == 2 and "does not exist" in missing.output


def test_a_live_a_failed_and_a_crashed_run(tmp_path):
    def look_and_fail(trainer, result):
        if result.step == 9:
            assert ">running<" in jd.report(tmp_path).html
            raise KeyError("<b>")

    with pytest.raises(KeyError):
        trainer_for(batch_size=8, output_dir=tmp_path).fit(examples(56), hooks=[look_and_fail])
    page = jd.report(tmp_path).html
    assert ">failed<" in page and "at step 9: KeyError: &#x27;&lt;b&gt;" in page
    status = json.loads((tmp_path / "monitor.json").read_text())
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        status |= {"state": "running", "process": [status["process"][0], gone.pid]}
    (tmp_path / "monitor.json").write_text(json.dumps(status))
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write('{"step": 10, "metrics": {"é'.encode()[:-1])
    assert ">crashed<" in jd.report(tmp_path).html
    (tmp_path / "monitor.json").write_text("{")
    assert ">unknown<" in jd.report(tmp_path).html


def test_a_run_that_was_killed_after_its_last_save_gets_its_report(tmp_path):
    trainer_for(batch_size=8, epochs=1, output_dir=tmp_path).fit(examples(16))
    status = json.loads((tmp_path / "monitor.json").read_text())
    (tmp_path / "monitor.json").write_text(json.dumps(status | {"state": "running"}))
    (tmp_path / "report.html").unlink()
    trainer_for(batch_size=8, epochs=1, output_dir=tmp_path).fit(examples(16))
    assert json.loads((tmp_path / "monitor.json").read_text()) == status
    assert ">finished<" in (tmp_path / "report.html").read_text()


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes(tmp_path):
    losses = np.random.default_rng(0).random(60_000)
    losses[[777, 31_415, 50_000]] = 99, -5, np.nan
    rows = [
        {"step": i + 1, "seconds": i / 8, "wire_bytes": i, "loss": x} for i, x in enumerate(losses)
    ]
    (tmp_path / "metrics.jsonl").write_bytes(encode(rows))
    drawn = figures(jd.report(tmp_path).html)
    (trace,) = [t for figure in drawn for t in figure["data"] if t["name"] == "training"]
    points = dict(zip(trace["x"], trace["y"], strict=True))
    assert (points[778], points[31_416]) == (99, -5) and len(points) < 2000


@pytest.mark.slow
def test_in_a_browser_names_stay_text_and_nothing_is_fetched(runs, tmp_path):
    from playwright.sync_api import sync_playwright

    report = jd.report(*runs)
    (tmp_path / "cell.html").write_text('<meta charset="utf-8">' + report._repr_html_())
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for path in (report.save(tmp_path / "page.html"), tmp_path / "cell.html"):
            page, events = browser.new_page(), []
            page.on("pageerror", lambda error, events=events: events.append(str(error)))
            page.on("request", lambda request, events=events: events.append(request.url))
            page.goto(path.as_uri(), timeout=120_000)
            frame = page.frames[-1]
            assert [event for event in events if not event.startswith("data:")] == [path.as_uri()]
            assert frame.evaluate("window.hit") is None and not frame.locator("img, a").count()
            assert HOSTILE in frame.locator("h1").first.text_content()
            assert HOSTILE in frame.locator(".legendtext").all_text_contents()
            assert f"Metric: {METRIC}" in frame.locator("figcaption").all_text_contents()
            assert frame.locator(".chart").count() == frame.locator(".js-plotly-plot").count() > 10


def test_a_recommendation_shows_its_measurement(tmp_path):
    trainer = trainer_for(batch_size=8, epochs=1, output_dir=tmp_path)
    sample = jd.GpuTelemetrySample(memory_usage=0.99)
    trainer.fit(examples(16), hooks=[lambda *_: trainer.record_gpu_telemetry(1, sample)])
    assert re.search("High memory.*device 1 is 99% full", own_text(jd.report(tmp_path).html))
