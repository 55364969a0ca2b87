"""The tab in a real TensorBoard, and the report, in headless Chromium."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from certify.test_triage import clinic
from display.browser import NAMES, check_numbers
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import evaluate
from lightning_selective.cli import main
from lightning_selective.functional import selective_curves

RUN = "erm <b>&amp;"
ROWS = loader(*data(400), batch_size=100)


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


def test_a_task_without_classes_says_nothing_of_them(page):
    rows = torch.arange(600)
    report = evaluate(correct=(rows % 5 > 0) | (rows > 300), confidence=rows - 1e4, groups=rows % 2)
    assert report.certify(accuracy=0.9).certified
    report.to_html("report.html")
    report.to_tensorboard("logs/run", figure=False)

    def check(view):
        page.expect(view.locator("#groups tbody tr")).to_have_count(2)
        page.expect(view.locator("svg.plot")).to_have_count(5)
        assert not re.findall(r"(?i)class|positive|softmax|margin|sensitiv", view.locator("body").inner_text())

    page.goto(Path("report.html").resolve().as_uri())
    check(page)
    with tensorboard("logs") as url:
        page.goto(f"{url}#selective")
        check(page.frame_locator("iframe"))


def write_raw(folder, blob):
    metadata = summary_pb2.SummaryMetadata(
        data_class=summary_pb2.DATA_CLASS_TENSOR, plugin_data={"plugin_name": "selective"}
    )
    value = {"tag": "val_selective/summary", "metadata": metadata, "tensor": make_tensor_proto(blob)}
    with SummaryWriter(folder) as writer:
        writer.file_writer.add_summary(summary_pb2.Summary(value=[value]), 1)


def test_the_tab_follows_training(page):
    Path("logs").mkdir()
    callback, history, expect = watch(group_names=NAMES), [], page.expect
    with tensorboard("logs", "--path_prefix=/behind/proxy") as url:
        page.goto(f"{url}#selective")
        tab = page.frame_locator("iframe")
        expect(tab.locator("#empty")).to_contain_text("SelectiveCallback(4")

        class Looks(pl.Callback):
            def on_validation_end(self, trainer, module):
                if not trainer.sanity_checking:
                    history.append(callback.curves)

            def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
                if history and batch_idx == 0:  # the page is never reloaded, and training is still going on
                    expect(tab.locator("#epoch-value")).to_have_text(
                        f"{trainer.current_epoch - 1}, step {trainer.global_step - 2} (newest)"
                    )
                    check_numbers(page, tab, callback.curves, 40)

        trainer(callback, Looks(), max_epochs=3, logger=TensorBoardLogger("logs", RUN, "")).fit(Model(), ROWS, ROWS)
        tab.locator("#coverage-slider").fill("99")
        check_numbers(page, tab, history[2], 100)
        tab.locator("#epoch-slider").press("Home")
        check_numbers(page, tab, history[0], 100)
        tab.locator("#coverage-slider").press("ArrowRight")
        check_numbers(page, tab, history[0], 99)

        tab.get_by_role("button", name="Kept", exact=True).press("Enter")
        kept = list(map(int, tab.locator("td.kept").all_text_contents()))
        assert kept == sorted(kept)
        expect(tab.get_by_role("button", name="Kept", exact=True)).to_be_focused()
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
        expect(tab.locator("#groups tbody tr")).to_have_count(8)
        tab.locator("#other").select_option("y newer")
        expect(tab.locator("#notes")).to_contain_text("format version 99")
        expect(tab.locator("#groups tbody tr")).to_have_count(4)
        tab.locator("#other").select_option("")
        tab.locator("#run").select_option("x damaged")
        expect(tab.locator("#notes")).to_contain_text("damaged and cannot be shown")
        tab.locator("#run").select_option(RUN)
        check_numbers(page, tab, history[0], 99)  # switching runs has kept the epoch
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
    assert len(requests) == 1 and page.locator("figure").count() == 9


def fit(name, callback=None, model=None, rows=ROWS, extra=(), resume=None, **options):
    options = {
        "max_epochs": 3,
        "logger": TensorBoardLogger("logs", name),
        "enable_checkpointing": bool(extra),
        **options,
    }
    (fitter := trainer(callback or watch(), *extra, **options)).fit(model or Model(), rows, ROWS, ckpt_path=resume)
    return fitter


def test_a_sweep_a_link_and_comparing_by_epoch(page):
    long_names = [f"{'a very long name that only differs at its end ' * 2}{end}" for end in "abcd"]
    accuracy = {}
    for number in (1, 2, 10):
        callback = watch(group_names=long_names)
        fit(
            f"sweep{number}",
            callback,
            rows=loader(*data(400), batch_size=40 * number),
            max_epochs=2 if number == 10 else 4,
        )
        accuracy[f"sweep{number}/version_0"] = float(callback.curves.min_group_accuracy[100])
    expect = page.expect
    with tensorboard("logs") as url:
        page.goto(f"{url}#selective")
        tab = page.frame_locator("iframe")
        names = tab.locator("#all-runs tbody button")
        tab.get_by_role("button", name="Run", exact=True).click()
        expect(names).to_have_text(list(accuracy))
        place = tab.locator("#coverage-slider").bounding_box()
        tab.locator("#coverage-slider").fill("99")
        tab.get_by_role("button", name="Lowest accuracy").click()
        expect(names).to_have_text(sorted(accuracy, key=accuracy.get, reverse=True))
        expect(tab.locator("td.run-worst.best")).to_have_text(f"{max(accuracy.values()):.1%}")
        shown = tab.locator("#groups tbody label span").all_text_contents()
        assert sorted(name[-1] for name in shown) == list("abcd") and max(map(len, shown)) < 40

        tab.locator("#run").select_option("sweep1/version_0")
        expect(tab.locator("#epoch-value")).to_have_text("3, step 39 (newest)")
        tab.locator("#other").select_option("sweep10/version_0")
        expect(tab.locator("#notes")).to_contain_text("has no epoch 3, and is shown at its epoch 1")
        plot = tab.locator("#history .plot")
        plot.hover(position={"x": plot.bounding_box()["width"] - 22, "y": 50})
        expect(tab.locator("#history .tip")).to_contain_text("At epoch 3")
        tip = tab.locator("#history .tip").text_content()
        assert "sweep10" not in tip and "differs at its end" in tip
        tab.locator("#epoch-slider").fill("0")
        expect(tab.locator("#notes")).to_be_empty()  # although step 9 is nearest to the other run's epoch 1
        expect(tab.locator("#epoch-value")).to_have_text("0, step 9")
        assert tab.locator("#coverage-slider").bounding_box()["x"] == place["x"]

        before, link = tab.locator("main").text_content(), page.url
        page.goto("about:blank")
        page.goto(link)
        expect(tab.locator("main")).to_have_text(before)
        assert tab.locator("#coverage-slider").bounding_box() == place


def test_nothing_stale_looks_current(page):
    class Diverges(Model):
        def forward(self, x):
            return self.net(x) * (torch.nan if self.current_epoch == 2 and not self.training else 1)

    fit("resumed", extra=[ModelCheckpoint("ckpt", "last")], max_epochs=2)
    fit("resumed", resume="ckpt/last.ckpt", max_epochs=4)
    with pytest.warns(UserWarning, match="logs NaN"):
        fit("diverged", model=Diverges(lambda m, b: torch.nn.functional.cross_entropy(m(b[0]), b[1])))
    fitter = fit("long", max_epochs=14)
    for rows in (400, 200):
        fitter.test(Model(), loader(*data(rows), batch_size=100), verbose=False)
    old = (Path(__file__).parents[1] / "released/fixtures/summary_v1.bin").read_bytes()
    write_raw("logs/version 0.1", old + b"!")
    expect = page.expect
    with tensorboard("logs", "--load_fast=false") as url:
        page.goto(f"{url}#selective")
        tab = page.frame_locator("iframe")
        expect(tab.locator("#run option")).to_have_text(
            ["diverged/version_0", "long/version_0", "resumed/version_1", "version 0.1"]
        )
        tab.locator("#run").select_option("resumed/version_1")
        expect(tab.locator("#epoch-value")).to_have_text("3, step 15 (newest)")
        expect(tab.locator("#epoch-slider")).to_have_attribute("max", "3")
        tab.locator("#run").select_option("diverged/version_0")
        expect(tab.locator("#notes")).to_contain_text("epoch 2: there are no results. `preds` has 400 row(s) with NaN")
        expect(tab.locator("#notes")).to_contain_text("Shown is its last result, of epoch 1")
        tab.locator("#run").select_option("version 0.1")
        expect(tab.locator("#facts")).to_contain_text("a confidence of at least")
        tab.locator("#run").select_option("long/version_0")
        expect(tab.locator("#notes")).to_contain_text("10 of its 14 validations are here")
        tab.locator("#tag").select_option("test_selective/summary")
        expect(tab.locator("#epoch-value")).to_contain_text("2 of 2")
        sizes = [sum(map(int, tab.locator("td.count").all_text_contents()))]
        tab.locator("#epoch-slider").fill("0")
        expect(tab.locator("#epoch-value")).to_contain_text("1 of 2")
        assert [*sizes, sum(map(int, tab.locator("td.count").all_text_contents()))] == [200, 400]


def test_a_repair_opens_beside_its_model_and_labels_can_be_chosen(page):
    x, _, g = data(400)
    model = Model(lambda m, b: torch.nn.functional.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    callback = watch(labels=["<b>Mass", "Edema"], name="findings")
    trainer(callback, logger=TensorBoardLogger("logs", "xray", "")).test(
        model, loader(x, (x[:, :2] > 0.5).float(), g), verbose=False
    )
    trainer(watch(repair=True), logger=TensorBoardLogger("logs", "erm", "")).validate(
        shortcut_model(), loader(*shortcut_rows(1500, 1), batch_size=500), verbose=False
    )
    expect = page.expect
    with tensorboard("logs") as url:
        page.goto(f"{url}#selective")
        tab = page.frame_locator("iframe")
        expect(tab.locator("#other")).to_have_value("erm + second opinion")
        expect(tab.locator("article")).to_have_count(2)
        expect(tab.locator("#repair")).to_contain_text("class 1 (sensitivity) at 80%")
        expect(tab.locator("article").first).to_have_class("alarm")
        tab.locator("#tag").select_option("test_findings/summary")
        expect(tab.locator("#notes")).to_contain_text("erm has no results for the stage")
        tab.locator("#other").select_option("")
        tab.locator("#run").select_option("xray")
        expect(tab.locator("#labels tbody tr")).to_have_count(2)
        for label, curves in callback.curves_by_label.items():
            tab.locator("#label").select_option(label)
            expect(tab.locator("#facts")).to_contain_text(f"{label}: Keeping")
            expect(tab.locator("#facts .average")).to_have_text(f"{float(curves.accuracy[40]):.1%}")


def test_the_report_says_passed_or_failed_and_opens_at_the_certified_point(page, capsys):
    x, y, g = data(4000)
    pd.DataFrame({"z": (x[:, 1] - x[:, 0]).double(), "y": y, "g": g}).to_csv("rows.csv")
    flags = [
        "audit",
        "rows.csv",
        "--logits",
        "z",
        "--target",
        "y",
        "--group",
        "g",
        "--group-weights",
        "9",
        "1",
        "1",
        "1",
    ]
    assert main([*flags, "--min-worst-accuracy", "0.99", "--max-gap", "0.5", "--html", "failed.html"]) == 3
    page.goto(Path("failed.html").resolve().as_uri())
    page.expect(page.locator("#outcome h2")).to_have_text("Failed")
    page.expect(page.locator("#outcome th")).to_have_text(["Missed", "Met"])
    capsys.readouterr()
    assert main([*flags, "--certify", "0.8", "--html", "passed.html", "--json"]) == 0
    certificate = json.loads(capsys.readouterr().out)["certificate"]
    page.goto(Path("passed.html").resolve().as_uri())
    page.expect(page.locator("#outcome h2")).to_have_text("Passed")
    page.expect(page.locator("#coverage-value")).to_contain_text("(certified)")
    kept = sum(int(text.replace(",", "")) for text in page.locator("td.kept").all_text_contents())
    assert kept == round(4000 * certificate["coverage"]) and page.locator("#accuracy path.mark").count() == 1
    assert page.locator("#facts .threshold").text_content() in certificate["message"]
    for part in (
        "rows.csv: logits 'z'",
        "4,000 rows counted",
        "population of 0 75.0%",
        "Weighted coverage",
        "equalized odds difference",
        "Robin Hood",
    ):
        page.expect(page.locator("main")).to_contain_text(part)
    page.emulate_media(media="print")
    assert page.evaluate("groups.scrollHeight <= groups.clientHeight && groups.scrollWidth <= groups.clientWidth")


def test_a_notebook_shows_the_report(page):
    trainer(callback := watch(group_names=NAMES)).test(Model(), ROWS, verbose=False)
    page.set_content(callback.report._repr_html_())
    check_numbers(page, page.frame_locator("iframe"), callback.curves, 40)


def test_the_table_of_runs_and_runs_that_go_on(page):
    def scores(wrong_when_sure):
        """Group 0 is worst at 100%, but group 1 may be wrong on all that it keeps."""
        rows = torch.arange(400)
        group, sure = rows % 2, 1 + rows / 100
        is_wrong = torch.where(group == 0, rows < 180, (rows >= 240) & wrong_when_sure | (rows == 399))
        return evaluate(sure, (~is_wrong).long(), group, group_names=["low", "other"])

    middle = "x" * 70
    for number in range(18):
        scores(number == 0).to_tensorboard(f"logs/{middle} {number} {middle}", figure=False)
    fit("a + b", extra=[ModelCheckpoint("ckpt", "last")], max_epochs=2)
    fit("dro", watch(dro=True), resume="ckpt/last.ckpt", max_epochs=3)
    expect = page.expect
    with tensorboard("logs") as url:
        page.goto(f"{url}?selective.run=a+%2B+b/version_0&selective.coverage=0.3#selective")
        tab = page.frame_locator("iframe")
        rows = tab.locator("#all-runs tbody tr")
        expect(rows).to_have_count(20)
        expect(rows.last.locator("td")).to_have_text(["–", "0.0%", "other", "60", "50.0%"])
        expect(tab.locator("#moved")).to_be_visible()
        names = rows.locator("button").all_text_contents()
        assert len(set(names)) == 20 and max(map(len, names)) <= 56
        assert tab.locator("#all-runs").evaluate(
            "it => it.scrollHeight <= it.clientHeight && it.scrollWidth <= it.clientWidth"
        )

        trainer(watch(repair=True), logger=TensorBoardLogger("logs", "repaired")).fit(Model(), ROWS, ROWS)
        fit("a + b", resume="ckpt/last.ckpt", max_epochs=4)
        expect(tab.locator("#run")).to_have_value("a + b/version_1")
        expect(tab.locator("#notes")).to_contain_text("a + b/version_0 was resumed as a + b/version_1")
        expect(tab.locator("#epoch-slider")).to_have_attribute("max", "3")
        tab.locator("#run").select_option("dro/version_0")
        expect(tab.locator("#epoch-slider")).to_have_attribute("max", "2")
        tab.locator("#epoch-slider").fill("0")
        expect(tab.locator("#notes")).to_contain_text("This is epoch 0 of a + b/version_0")


def test_a_repair_is_never_shown_beside_another_test(page):
    model, fitter = shortcut_model(), trainer(watch(repair=True), logger=TensorBoardLogger("logs", "erm", ""))
    with pytest.warns(UserWarning, match="without a repair head"):
        fitter.test(model, loader(*shortcut_rows(400, 5), batch_size=500), verbose=False)
    fitter.validate(model, loader(*shortcut_rows(1000, 1), batch_size=500), verbose=False)
    fitter.test(model, loader(*shortcut_rows(600, 2), batch_size=500), verbose=False)
    with tensorboard("logs") as url:
        page.goto(f"{url}?selective.tag=test_selective/summary#selective")
        tab = page.frame_locator("iframe")
        page.expect(tab.locator("article")).to_have_count(2)
        tab.locator("#epoch-slider").fill("0")
        page.expect(tab.locator("#notes")).to_contain_text("erm + second opinion has no result for this evaluation")
        page.expect(tab.locator("article")).to_have_count(1)


def test_a_page_with_labels_triage_and_found_groups_on_a_phone_and_on_paper(page):
    (z, y, table), (other, other_y, _) = clinic(), clinic(seed=1)
    table["site"] = np.where(np.arange(3000) % 5, "north", NAMES[0])
    z = z - 2.5 * ((table.site != "north") & (y == 1)).to_numpy()
    labels = ["Edema", "<b>Mass"]
    report = evaluate(
        np.stack([other, z], 1), np.stack([other_y, y], 1), table[["sex", "old"]], table=table, labels=labels
    )
    rule, found = report.triage(missed=0.2, false_alarms=0.1, label=labels[1]), report.find_groups(label=labels[1])
    report.to_html("page.html", title="Chest <i>", triage=rule, found=found)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(Path("page.html").resolve().as_uri())
    expect = page.expect
    expect(page.locator("h1")).to_have_text("Chest <i>")
    expect(page.locator("#outcome h2")).to_have_text("Passed with reservations")
    expect(page.locator("#reservations")).to_contain_text("were not checked: Edema")
    expect(page.locator("#reservations")).to_contain_text(f"no limit covers: class 1 with site = {NAMES[0]}")
    expect(page.locator(".triage tbody tr").first.locator("td").nth(2)).to_contain_text(
        f"{rule.groups[0].rows.reviewed:,}"
    )
    expect(page.locator(".found")).to_contain_text(f"site = {NAMES[0]}")
    losses = {
        label: float(each.curves.sensitivity[0] - each.curves.sensitivity[40]) for label, each in report.labels.items()
    }
    expect(page.locator("#labels tbody button")).to_have_text(sorted(losses, key=losses.get, reverse=True))
    expect(page.locator("#criteria tbody tr").first).to_contain_text("old=True")
    assert "Robin Hood" not in page.locator("#worst").text_content() and not page.locator("img").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.emulate_media(media="print")
    expect(page.locator(".printed-label > h2:visible")).to_have_text(labels)
    expect(page.locator(".groups:visible")).to_have_count(2)
