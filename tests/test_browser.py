"""The tab in a real TensorBoard, and the report, in headless Chromium."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter
from toys import Model, data, loader, trainer, watch

from lightning_selective.cli import main
from lightning_selective.functional import selective_curves

NAMES = ["<img src=x onerror=alert(1)>", "</script>", "a&amp;b", "plain"]
RUN = "erm <b>&amp;"
ROWS = loader(*data(400), batch_size=100)


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("there is no chromium on PATH")
    playwright.expect.set_options(timeout=40_000)
    with (
        playwright.sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=chromium)) as browser,
    ):
        page, problems = browser.new_page(viewport={"width": 1400, "height": 1100}), []
        page.on("dialog", lambda dialog: problems.append("a name ran as a script"))
        page.on("pageerror", lambda error: "selective" in (error.stack or "") and problems.append(error))
        # TensorBoard's own page may ask for fonts. Nothing leaves this machine, and the tab must not ask.
        page.route(
            re.compile(r"^https?://(?!127\.0\.0\.1)"),
            lambda route: (route.request.frame.parent_frame and problems.append(route.request.url), route.abort()),
        )
        page.expect = playwright.expect
        yield page
        assert not problems


@contextlib.contextmanager
def tensorboard(logdir, *flags):
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        logdir,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--reload_interval",
        "1",
    ]
    with (
        open("server.log", "w") as log,
        subprocess.Popen([*command, *flags], stderr=log, start_new_session=True) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not (found := re.search(r"http://127\S+", text := Path("server.log").read_text())):
                assert server.poll() is None and time.monotonic() < deadline, text
                time.sleep(0.2)
            yield found[0]
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def check_numbers(page, view, curves, at):
    page.expect(view.locator("#facts .threshold").first).to_have_text(str(curves.thresholds[at].numpy()))
    fields = {
        "accuracy": curves.group_accuracy,
        "agnostic": curves.agnostic_accuracy,
        "robin_hood": curves.robin_hood_accuracy,
    }
    fields |= {
        "agnostic_gap": curves.agnostic_gap,
        "tpr": curves.group_tpr,
        "fpr": curves.group_fpr,
        "interval": curves.group_accuracy_low,
    }
    order = [NAMES.index(name) for name in view.locator("tbody label span").all_text_contents()]
    assert view.locator("td.kept").all_text_contents() == [str(int(curves.group_kept[group, at])) for group in order]
    for column, values in fields.items():
        shown = [
            float(re.split("[%–]", text.replace("−", "-"))[0])
            for text in view.locator(f"td.{column}").all_text_contents()
        ]
        assert shown == pytest.approx((100 * values[order, at]).tolist(), abs=0.051)


def write_raw(folder, blob):
    metadata = summary_pb2.SummaryMetadata(
        data_class=summary_pb2.DATA_CLASS_TENSOR, plugin_data={"plugin_name": "selective"}
    )
    value = {"tag": "val_selective/summary", "metadata": metadata, "tensor": make_tensor_proto(blob)}
    with SummaryWriter(folder) as writer:
        writer.file_writer.add_summary(summary_pb2.Summary(value=[value]), 1)


@pytest.mark.parametrize("flags", [["--load_fast=true"], ["--load_fast=false", "--path_prefix=/behind/proxy"]])
def test_the_tab_follows_training(page, flags):
    Path("logs").mkdir()
    callback, history, expect = watch(group_names=NAMES), [], page.expect
    with tensorboard("logs", *flags) as url:
        page.goto(f"{url}#selective")
        tab = page.frame_locator("iframe")
        expect(tab.locator("#empty")).to_contain_text("SelectiveCallback(4")

        class Looks(pl.Callback):
            def on_validation_end(self, trainer, module):
                if not trainer.sanity_checking:  # the page is never reloaded, and training is still going on
                    history.append(callback.curves)
                    expect(tab.locator("#epoch-value")).to_have_text(
                        f"{trainer.current_epoch}, step {trainer.global_step - 1} (newest)"
                    )
                    check_numbers(page, tab, callback.curves, 40)

        trainer(callback, Looks(), max_epochs=3, logger=TensorBoardLogger("logs", RUN, "")).fit(Model(), ROWS, ROWS)
        tab.locator("#coverage-slider").fill("99")
        check_numbers(page, tab, history[2], 100)
        tab.locator("#epoch-slider").press("Home")
        check_numbers(page, tab, history[0], 100)
        tab.locator("#coverage-slider").press("ArrowRight")
        check_numbers(page, tab, history[0], 99)

        tab.get_by_role("button", name="Kept").press("Enter")
        kept = list(map(int, tab.locator("td.kept").all_text_contents()))
        assert kept == sorted(kept)
        expect(tab.get_by_role("button", name="Kept")).to_be_focused()
        tab.get_by_label("Draw plain").press("Space")
        expect(tab.locator("#coverage .line")).to_have_count(3)
        tab.locator("#accuracy .plot").hover()
        expect(tab.locator("#accuracy .tip")).to_contain_text(NAMES[0])

        write_raw("logs/x damaged", b"not a summary")
        write_raw("logs/y newer", zlib.compress(json.dumps({"version": 99}).encode()) + b"!")
        trainer(watch(group_names=NAMES, dro=True), logger=TensorBoardLogger("logs", "z dro", "")).fit(
            Model(), ROWS, ROWS
        )
        tab.locator("#other").select_option("z dro")
        expect(tab.locator("tbody tr")).to_have_count(8)
        tab.locator("#other").select_option("y newer")
        expect(tab.locator("#notes")).to_contain_text("format version 99")
        expect(tab.locator("tbody tr")).to_have_count(4)
        tab.locator("#other").select_option("")
        tab.locator("#run").select_option("x damaged")
        expect(tab.locator("#notes")).to_contain_text("damaged and cannot be shown")
        tab.locator("#run").select_option(RUN)
        check_numbers(page, tab, history[2], 99)
        assert not tab.locator("img").count()
        page.evaluate("document.body.classList.add('dark-mode')")
        expect(tab.locator("body")).to_have_css("background-color", "rgb(48, 48, 48)")


def test_the_report_is_self_contained(page):
    x, y, g = data(400)
    pd.DataFrame({"z": x[:, 1].double(), "y": y, "g": [NAMES[index] for index in g]}).to_parquet("<i>.parquet")
    assert (
        main(["audit", "<i>.parquet", "--logits", "z", "--target", "y", "--group", "g", "--html", "report.html"]) == 0
    )
    requests, curves = [], selective_curves(x[:, 1].double(), y, g, 4)
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(Path("report.html").resolve().as_uri())
    check_numbers(page, page, curves, 40)
    page.locator("#coverage-slider").fill("149")
    check_numbers(page, page, curves, 50)
    page.expect(page.locator("h1")).to_contain_text("<i>.parquet")
    assert len(requests) == 1 and page.locator("figure").count() == 6
