"""The tab in a real TensorBoard, in headless Chromium."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
import zlib
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from display.browser import NAMES, check_numbers
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import evaluate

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
    log_path = Path(logdir).with_name("server.log")
    with (
        open(log_path, "w") as log,
        subprocess.Popen([*command, *flags], stderr=log, start_new_session=True) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not (found := re.search(r"http://127\S+", text := log_path.read_text())):
                assert server.poll() is None and time.monotonic() < deadline, text
                time.sleep(0.2)
            yield found[0]
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (logdir := tmp_path_factory.mktemp("tensorboard") / "logs").mkdir()
    with tensorboard(logdir) as url:
        yield logdir, url


@pytest.fixture
def open_tab(server, page):
    """Tests share one TensorBoard, whose folder is ``logs``. Each sees only its own runs, by having its own stage."""
    logdir, url = server
    Path("logs").symlink_to(logdir)

    def newest_steps(stage):
        with urllib.request.urlopen(f"{url}data/plugin/selective/newest?tag={stage}/summary") as response:
            return [run["step"] for run in json.load(response)]

    def open_when_loaded(stage, steps, link=""):
        deadline = time.monotonic() + 60
        while sorted(newest_steps(stage)) != sorted(steps):
            assert time.monotonic() < deadline, newest_steps(stage)
            time.sleep(0.2)
        page.goto(f"{url}?selective.tag={stage}/summary&{link}#selective")
        return page.frame_locator("iframe")

    return open_when_loaded


def scores(wrong):
    """Two sites of 400 rows. The rural one is wrong on so many of its surest rows."""
    rows = torch.arange(800)
    is_wrong = (rows % 2 == 1) & (rows >= 800 - 2 * wrong)
    predicted = rows % 4 < 2
    return evaluate(
        (1 + rows / 200) * (2 * predicted - 1), (predicted ^ is_wrong).long(), rows % 2, group_names=["city", "rural"]
    )


def check_first_screen(page, tab, report):
    """The run, its status, the three lines and the chart are in view, on a laptop and on a phone."""
    page.expect(tab.locator(".lead")).to_have_text(report.verdict.lines[:3])
    page.expect(tab.locator("svg.plot:visible")).to_have_count(1)
    for width, height, parts in ((375, 740, ["article"]), (1280, 720, ["article", "#accuracy"])):
        page.set_viewport_size({"width": width, "height": height})
        for part in parts:
            page.expect(tab.locator(part)).to_be_in_viewport(ratio=1)
        assert tab.locator("html").evaluate("it => it.scrollWidth <= it.clientWidth")
    page.emulate_media(media="print")
    page.expect(tab.locator("#accuracy")).to_be_in_viewport(ratio=1)
    page.emulate_media(media="screen")


def test_of_twenty_runs_the_first_screen_shows_the_one_that_needs_attention(page, open_tab):
    middle, failing = "x" * 70, scores(200)
    failing.to_tensorboard("logs/oldest", prefix="val_twenty", figure=False)
    healthy = scores(2)
    for number in range(19):
        healthy.to_tensorboard(f"logs/{middle} {number} {middle}", prefix="val_twenty", figure=False)
    tab, expect = open_tab("val_twenty", [0] * 20), page.expect
    expect(tab.locator(".subject b")).to_have_text("oldest")
    expect(tab.locator(".status")).to_have_text("Serious problem")
    check_first_screen(page, tab, failing)
    expect(tab.locator("#accuracy .key")).to_contain_text("rural")
    expect(tab.locator("th[scope=col]:visible")).to_have_count(5)
    jargon = r"(?i)agnostic|robin|reference|softmax|margin|sensitiv|specific|treated alike"
    assert not re.findall(jargon, tab.locator(".one-label").inner_text())

    tab.get_by_label("Show all columns").check()
    expect(tab.locator("td.agnostic").first).to_be_visible()
    tab.get_by_text("All 20 runs, 1 with a serious problem").click()
    names = tab.locator("#all-runs tbody button").all_text_contents()
    assert names[0] == "oldest" and len(set(names)) == 20 and max(map(len, names)) <= 56
    tab.locator("#all-runs tbody button").last.click()
    expect(tab.locator(".status")).to_have_text("No problem found")
    expect(tab.locator("article")).to_be_in_viewport(ratio=1)


def test_fourteen_labels_leave_the_answer_on_the_first_screen(page, open_tab):
    target, site = torch.randint(2, (600, 14)), torch.arange(600) % 2
    logits = 2.0 * (2 * target - 1) + torch.randn(600, 14)
    logits[site == 1, 9] *= -1
    report = evaluate(logits, target, site, labels=[f"<b>finding {number}" for number in range(14)])
    report.to_tensorboard("logs/xray", prefix="val_labels", figure=False)
    tab = open_tab("val_labels", [0])
    page.expect(tab.locator(".subject")).to_contain_text("<b>finding 9")
    check_first_screen(page, tab, report)
    tab.get_by_text("All labels").click()
    page.expect(tab.locator("#labels tbody tr:visible")).to_have_count(14)
    tab.get_by_role("button", name="<b>finding 3").click()
    page.expect(tab.locator(".subject")).to_contain_text("<b>finding 3")
    page.expect(tab.locator("#facts .average")).to_have_text(f"{report.labels['<b>finding 3'].curves.accuracy[40]:.1%}")


def test_no_run_is_called_best_and_each_shows_what_its_accuracy_hides(page, open_tab):
    rows = torch.arange(1000)
    target, site, sure = (rows % 25 == 0).long(), rows % 2, 1 + rows / 1000
    sees = torch.where((target == 1) | (rows % 10 == 1), sure, -sure)
    for name, logits, groups in (("blind", -sure, site), ("sees", sees, site), ("ungrouped", sees, None)):
        evaluate(logits, target, groups).to_tensorboard(f"logs/{name}", prefix="val_best", figure=False)
    tab = open_tab("val_best", [0] * 3)
    tab.get_by_text("All 3 runs").click()
    blind, sees, ungrouped = (tab.locator("#all-runs tr", has_text=name) for name in ("blind", "sees", "ungrouped"))
    page.expect(blind.locator(".run-found")).to_have_text("0.0%")
    page.expect(blind.locator(".run-status")).to_have_text("Serious problem")
    page.expect(ungrouped).to_contain_text("other groups")
    page.expect(sees).not_to_contain_text("other groups")
    page.expect(sees.locator(".run-worst")).to_have_text("80.0%")
    page.expect(sees.locator(".run-interval")).to_have_text("75.8–83.6%")  # Wilson's, for 320 of 400
    looks = "cells => cells.map(it => getComputedStyle(it).color + getComputedStyle(it).fontWeight)"
    assert len(set(tab.locator("td.run-worst").evaluate_all(looks))) == 1


def test_weighted_figures_are_marked(page, open_tab):
    x, y, g = data(400)
    evaluate(x[:, 1] - x[:, 0], y, g, group_weights=[9, 1, 1, 1]).to_tensorboard(
        "logs/weights", prefix="val_weights", figure=False
    )
    tab = open_tab("val_weights", [0])
    for figure in ("coverage", "accuracy", "sensitivity", "specificity", "share of positives kept"):
        page.expect(tab.locator("#facts")).to_contain_text(f"weighted {figure}")
    everyone = tab.locator("#classes tbody tr").first
    page.expect(everyone.locator("th")).to_have_text("all rows, weighted")
    page.expect(everyone.locator(".positives")).to_contain_text(f"of {int(y.sum())}, unweighted")
    page.expect(tab.locator("#accuracy .key")).to_contain_text("weighted average")


def test_a_task_without_classes_says_nothing_of_them(page, open_tab):
    rows = torch.arange(600)
    report = evaluate(correct=(rows % 5 > 0) | (rows > 300), confidence=rows - 1e4, groups=rows % 2)
    report.to_tensorboard("logs/answers", prefix="val_answers", figure=False)
    tab = open_tab("val_answers", [0])
    page.expect(tab.locator("svg.plot")).to_have_count(5)
    tab.get_by_text("More charts").click()
    tab.get_by_label("Show all columns").check()
    assert not re.findall(r"(?i)class|positive|softmax|margin|sensitiv|missed", tab.locator("body").inner_text())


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

        tab.get_by_label("Show all columns").check()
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


def fit(name, callback=None, model=None, rows=ROWS, extra=(), resume=None, **options):
    options = {
        "max_epochs": 3,
        "logger": TensorBoardLogger("logs", name),
        "enable_checkpointing": bool(extra),
        **options,
    }
    (fitter := trainer(callback or watch(), *extra, **options)).fit(model or Model(), rows, ROWS, ckpt_path=resume)
    return fitter


def test_a_sweep_a_link_and_comparing_by_epoch(page, open_tab):
    long_names = [f"{'a very long name that only differs at its end ' * 2}{end}" for end in "abcd"]
    accuracy = {}
    for number in (1, 2, 10):
        callback = watch(group_names=long_names, name="sweep")
        fit(
            f"sweep{number}",
            callback,
            rows=loader(*data(400), batch_size=40 * number),
            max_epochs=2 if number == 10 else 4,
        )
        accuracy[f"sweep{number}/version_0"] = float(callback.curves.min_group_accuracy[100])
    expect = page.expect
    tab = open_tab("val_sweep", [39, 19, 1])
    tab.get_by_text("All 3 runs").click()
    names = tab.locator("#all-runs tbody button")
    tab.get_by_role("button", name="Run", exact=True).click()
    expect(names).to_have_text(list(accuracy))
    place = tab.locator("#coverage-slider").bounding_box()["x"]
    tab.locator("#coverage-slider").fill("99")
    tab.get_by_role("button", name="Lowest accuracy").click()
    expect(names).to_have_text(sorted(accuracy, key=accuracy.get))
    expect(tab.locator("td.run-worst").last).to_have_text(f"{max(accuracy.values()):.1%}")
    shown = tab.locator("#groups tbody label span").all_text_contents()
    assert sorted(name[-1] for name in shown) == list("abcd") and max(map(len, shown)) < 40

    tab.locator("#run").select_option("sweep1/version_0")
    expect(tab.locator("#epoch-value")).to_have_text("3, step 39 (newest)")
    tab.locator("#other").select_option("sweep10/version_0")
    expect(tab.locator("#notes")).to_contain_text("has no epoch 3, and is shown at its epoch 1")
    tab.get_by_text("More charts").click()
    plot = tab.locator("#history .plot")
    plot.hover(position={"x": plot.bounding_box()["width"] - 22, "y": 50})
    expect(tab.locator("#history .tip")).to_contain_text("At epoch 3")
    tip = tab.locator("#history .tip").text_content()
    assert "sweep10" not in tip and "differs at its end" in tip
    tab.locator("#epoch-slider").fill("0")
    expect(tab.locator("#notes")).to_be_empty()  # although step 9 is nearest to the other run's epoch 1
    expect(tab.locator("#epoch-value")).to_have_text("0, step 9")
    assert tab.locator("#coverage-slider").bounding_box()["x"] == place

    before, link = tab.locator("main").text_content(), page.url
    page.goto("about:blank")
    page.goto(link)
    expect(tab.locator("main")).to_have_text(before)
    assert tab.locator("#coverage-slider").bounding_box()["x"] == place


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


def test_a_run_gives_way_only_to_one_that_goes_on_from_its_end(page, open_tab):
    def train(name, **options):
        fit(name, watch(name="resumes", dro=name == "dro"), **options)

    train("a + b", extra=[ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)], max_epochs=3)
    train("a + b", resume="ckpt/epoch=0.ckpt", max_epochs=3)  # it catches up
    train("a + b", resume="ckpt/epoch=0.ckpt", max_epochs=4, check_val_every_n_epoch=4)  # its first result is later
    train("dro", resume="ckpt/epoch=2.ckpt", max_epochs=4)
    tab, expect = open_tab("val_resumes", [11, 11, 15, 15], "selective.run=a+%2B+b/version_0"), page.expect
    expect(tab.locator(".subject")).to_have_text("a + b/version_0, validation, resumes, epoch 2")
    expect(tab.locator("#notes")).to_be_empty()

    train("a + b", resume="ckpt/epoch=2.ckpt", max_epochs=5)
    expect(tab.locator("#notes")).to_contain_text("a + b/version_0 was resumed as a + b/version_3")
    expect(tab.locator("#epoch-slider")).to_have_attribute("max", "4")
    tab.locator("#run").select_option("dro/version_0")
    expect(tab.locator("#epoch-slider")).to_have_attribute("max", "3")
    tab.locator("#epoch-slider").fill("0")
    expect(tab.locator("#notes")).to_contain_text("This is epoch 0 of a + b/version_0")


def test_a_loop_is_paired_with_a_trainer_from_its_first_epoch(page, open_tab):
    fit("trainer", watch(name="loop"))
    for epoch in range(3):
        scores(epoch).to_tensorboard("logs/loop", epoch, prefix="val_loop", figure=False)
    tab = open_tab("val_loop", [11, 2], "selective.run=loop&selective.other=trainer/version_0&selective.epoch=1")
    page.expect(tab.locator(".subject")).to_contain_text(["step 1", "epoch 1"])
    page.expect(tab.locator("#notes")).to_be_empty()


def test_a_repair_is_named_and_stays_with_its_own_run_and_test(page, open_tab):
    model, expect = shortcut_model(), page.expect
    fitter = trainer(watch(repair=True, name="repair"), logger=TensorBoardLogger("logs", "erm", ""))
    with pytest.warns(UserWarning, match="without a repair head"):
        fitter.test(model, loader(*shortcut_rows(400, 5), batch_size=500), verbose=False)
    fitter.validate(model, loader(*shortcut_rows(1000, 1), batch_size=500), verbose=False)
    fitter.test(model, loader(*shortcut_rows(600, 2), batch_size=500), verbose=False)
    scores(2).to_tensorboard("logs/unrepaired", prefix="test_repair", figure=False)
    tab = open_tab("test_repair", [0] * 4)
    expect(tab.locator(".subject b")).to_have_text("erm")
    tab.get_by_role("button", name="(second opinion)").click()
    tab.get_by_text("What the repair gains").click()
    expect(tab.locator("#repair h3")).to_contain_text("erm + second opinion: ")
    tab.locator("#run").select_option("unrepaired")
    expect(tab.locator(".subject b")).to_have_text(["unrepaired"])
    expect(tab.locator("#repair")).to_be_hidden()

    tab.locator("#run").select_option("erm")
    tab.locator("#other").select_option("erm + second opinion")
    expect(tab.locator("article")).to_have_count(2)
    tab.locator("#epoch-slider").fill("0")
    expect(tab.locator("#notes")).to_contain_text("erm + second opinion has no result for this evaluation")
    expect(tab.locator("article")).to_have_count(1)
    expect(tab.locator(".repaired")).to_have_count(0)
