"""What the callback writes, read back from real event files."""

import io
import math
import re
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from PIL import Image
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger
from scipy.stats import binomtest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter
from toys import Model, assert_close, data, loader, trainer, watch

from lightning_selective import evaluate
from lightning_selective.cli import demo, main
from lightning_selective.display.figure import card, new_figure, overview, plot_panel, to_png
from lightning_selective.display.summarize import summarize, summarize_report
from lightning_selective.display.summary import SummaryError, decode, encode
from lightning_selective.functional import selective_curves

ROWS = loader(*data())
AWKWARD = ["a|b", "<img src=x>", "_$\\frac{$_ **", "[x](y)\n# é"]


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"images": 0, "tensors": 0}).Reload()


def test_each_epoch_reaches_tensorboard_and_other_loggers():
    backend, callback = matplotlib.get_backend(), watch(figure=True, dro=True, group_names=AWKWARD)
    pyplot = sys.modules.get("matplotlib.pyplot")
    open_figures = pyplot and pyplot.get_fignums()
    model, fitted = (
        Model(),
        trainer(callback, max_epochs=3, logger=[TensorBoardLogger(".", "tb", ""), CSVLogger(".", "csv", 0)]),
    )
    fitted.fit(model, ROWS, ROWS)
    fitted.test(model, ROWS, verbose=False)
    trainer(callback, logger=TensorBoardLogger(".", "tb", "")).validate(model, ROWS, verbose=False)
    assert matplotlib.get_backend() == backend and (pyplot and pyplot.get_fignums()) == open_figures

    log = events("tb")
    assert sorted(log.Tags()["images"]) == [f"{stage}_selective/curves" for stage in ("test", "val", "validate")]
    steps = [event.step for event in log.Scalars("val_selective/accuracy_cov80")][:3]
    assert steps == [3, 7, 11] and log.Images("val_selective/curves")[-1].step == 11
    image = log.Images("val_selective/curves")[-1]
    assert Image.open(io.BytesIO(image.encoded_image_string)).size == (image.width, image.height)
    assert_close(log.Scalars("train_selective_dro_weight/a|b")[-1].value, callback.dro.weights[0])
    summary = decode(log.Tensors("val_selective/summary")[-1].tensor_proto.string_val[0])
    assert summary["epoch"] == 2 and [group["name"] for group in summary["groups"]] == AWKWARD
    assert_close(summary["accuracy"], callback.curves.accuracy)
    assert "val_selective/worst_group_accuracy_cov80" in Path("csv/version_0/metrics.csv").read_text()

    page = markdown_to_safe_html(log.Tensors("val_selective/groups/text_summary")[-1].tensor_proto.string_val[0])
    assert [row.count("<td") for row in page.split("<tr>") if "<td" in row] == ([7] * 4 + [7] * 5) * 3
    assert not re.search("<(img|a|strong|em|h1)", page)


def test_without_tensorboard_the_figure_is_saved_or_sent():
    class TakesImages(Logger):
        name, version, images = "images", 0, ()

        def log_metrics(self, metrics, step=None): ...

        def log_hyperparams(self, params): ...

        def log_image(self, key, images, step=None):
            self.images += ((key, images[0].size, step),)

    trainer(watch(figure=True), logger=CSVLogger(".", "csv", 0)).fit(Model(), ROWS, ROWS)
    assert Image.open("csv/version_0/figures/val_selective_curves_step000003.png").size == (1350, 860)
    trainer(watch(figure=True), logger=(logger := TakesImages())).fit(Model(), ROWS, ROWS)
    assert logger.images == (("val_selective/curves", (1350, 860), 3),)


def test_an_unwritable_figure_only_warns():
    Path("figures").write_text("in the way")
    with pytest.warns(UserWarning, match="could not write its figure"):
        (fitted := trainer(watch(figure=True), max_epochs=2)).fit(Model(), ROWS, ROWS)
    assert fitted.current_epoch == 2


@pytest.mark.parametrize(("rows", "groups"), [(0, 2), (1, 1), (500, 50), (3000, 300)])
def test_figures_of_any_size(rows, groups):
    x, y, g = data(rows, groups=groups)
    confidence = x[:, 1].masked_fill(x[:, 1] > 1, torch.inf)
    curves = selective_curves(x[:, 0], y, g, groups, confidence=confidence)
    summary = summarize(curves, [f"_$\\x{index}$" for index in range(groups)])
    figure = overview(summary)
    assert to_png(figure) and to_png(card(summary)) and len(summary["groups"]) == min(groups, 100)
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert not any(axes.get_legend() for axes in figure.axes)  # it would cover the curves
    assert len(names) <= 10 and f"_$\\x{int(curves.worst_group)}$" in names


@pytest.mark.parametrize(
    ("panel", "field"),
    [("accuracy",) * 2, ("sensitivity",) * 2, ("specificity",) * 2, ("right_kept", "tpr"), ("wrong_kept", "fpr")],
)
def test_a_panel_draws_each_groups_curve_on_the_given_axes(panel, field):
    x, y, g = data(400)
    curves = selective_curves(x[:, 1], y, g, 4, coverages=[1.0, 0.7])
    other, axes = new_figure(4, 3).subplots(2)
    plot_panel(summarize(curves), panel, axes)
    assert_close([line.get_ydata().tolist() for line in axes.lines[:4]], getattr(curves, f"group_{field}"))
    assert not other.lines


def test_a_panel_for_a_paper_has_the_users_style_and_whole_names():
    x, y, g = data(400)
    names = [f"_${index} patients of the northern district's teaching hospital$" for index in range(4)]
    report = evaluate(x[:, 1], y, g, group_names=names)
    worst = int(report.curves.worst_group)
    style = {"font.size": 7, "lines.linewidth": 5, "axes.prop_cycle": matplotlib.cycler(color=list("rgbm"))}
    with matplotlib.rc_context(style):
        figure = new_figure(6, 3)
        left, right = figure.subplots(1, 2)
        right.set_prop_cycle(color=list("cykr"))
        assert report.plot(panel="worst_group", ax=left) is report.plot(ax=right) is figure
    assert len(figure.axes) == 2 and names[worst] in left.get_title() and to_png(figure)
    assert_close(left.lines[0].get_ydata(), report.curves.group_accuracy[worst])
    assert left.lines[0].get_color() == "r" and [line.get_color() for line in right.lines[:4]] == list("cykr")
    legend = right.get_legend().get_texts()
    assert [text.get_text() for text in legend] == [*names, "average"]
    assert {text.get_fontsize() for text in (*legend, right.xaxis.label, *right.get_xticklabels())} == {7}
    assert min(line.get_linewidth() for line in right.lines) >= 4 and right.spines["top"].get_visible()
    for unknown in ("worst", "labels"):
        with pytest.raises(ValueError, match="one of .*'worst_group'.*'margins'"):
            report.plot(panel=unknown)


def test_a_panel_of_one_label():
    x, y, g = data(400)
    labels = ["an enlarged cardiomediastinum", "effusion"]
    report = evaluate(x[:, :2], torch.stack([y, y], 1), g, labels=labels)
    for label in labels:
        (axes,) = report.plot("accuracy", label=label).axes
        assert label in axes.get_title()
        assert_close(axes.lines[0].get_ydata(), report.labels[label].curves.group_accuracy[0])
    assert {text.get_text() for text in report.plot("labels").axes[0].get_yticklabels()} == set(labels)
    with pytest.raises(ValueError, match="one of .*effusion"):
        report.plot("accuracy", label="hernia")


def test_tensorboard_gets_one_panel_and_no_series_that_is_always_nan():
    x, y, _ = data(200)
    rows, key = loader(x, y, y, batch_size=100), "val_selective_group_sensitivity_cov80/group 0"
    callback = watch(figure=True)  # two groups are empty, and the others have one class each
    (fitted := trainer(callback, logger=TensorBoardLogger(".", "tb", ""))).fit(Model(), rows, rows)
    assert fitted.callback_metrics[key].isnan()  # a checkpoint that monitors it still finds it
    callback.report.to_tensorboard("loop")
    for log in (events("tb"), events("loop")):
        tags = log.Tags()["scalars"]
        assert key.replace("group 0", "group 1") in tags
        assert not any(math.isnan(log.Scalars(tag)[0].value) for tag in tags)
        assert log.Images("val_selective/curves")[0].width == 800
    for step, groups in enumerate([y, 0 * y]):  # a series that stops having a value shows it
        evaluate(x[:, 1], y, groups, num_groups=2).to_tensorboard("lost", step, figure=False)
    assert math.isnan(events("lost").Scalars("val_selective_group_accuracy/group 1")[1].value)


def test_a_loop_has_the_epochs_and_the_statuses_of_a_callback():
    # Twelve errors among 40 rows are evidence enough at the first validation, and not at the last.
    groups, rows = torch.arange(440) >= 400, torch.arange(440)
    is_wrong = torch.where(groups, rows < 412, rows % 12 == 0)
    target = rows % 2
    logits = torch.where(is_wrong ^ (target == 1), 2.0, -2.0)

    class Fixed(Model):
        def validation_step(self, batch, batch_idx):
            return {"logits": logits, "target": target, "group": groups.long()}

    fitted = trainer(watch(2, group_key="group"), max_epochs=12, logger=TensorBoardLogger(".", "tb", ""))
    fitted.fit(Fixed(), loader(*data(8, groups=2)), loader(*data(440, groups=2), batch_size=440))
    for epoch in range(12):
        evaluate(logits, target, groups.long()).to_tensorboard("loop", 50 * epoch, epoch=epoch, figure=False)
    seen = []
    for folder in ("tb", "loop"):
        written = events(folder).Tensors("val_selective/summary")
        summaries = [decode(event.tensor_proto.string_val[0]) for event in written]
        seen.append(sorted((each["epoch"], each["look"], each["status"]) for each in summaries))
    assert seen[0] == seen[1] and seen[1][0] == (0, 1, "serious") and seen[1][-1][2] != "serious"


DAMAGES = {
    "accuracy": [0.5],
    "coverage": ["0.9", "0.8"],
    "worst": 1.0,
    "version": 0,
    "repair": {"title": "no losses"},
    "parent": ["a run"],
    "verdict": None,
    "lowest": [],
    "rates": {"of no group": [0.5, 0.5]},
}


@pytest.mark.parametrize("key", DAMAGES)
def test_a_damaged_summary_is_refused(key):
    x, y, g = data(40)
    summary = summarize_report(evaluate(x[:, 1], y, g), only=[1.0, 0.7])
    assert decode(encode(summary)) == summary
    with pytest.raises(SummaryError, match="damaged"):
        decode(encode(summary | {key: DAMAGES[key]}))


def test_a_label_without_rows_has_a_page():
    x, y, g = data(400)
    target = torch.stack([y, torch.full_like(y, -100)], 1)
    evaluate(x[:, :2], target, g, labels=["known", "unknown"]).to_html("page.html")
    assert "There are no rows to judge" in Path("page.html").read_text()


def test_the_verdict_is_printed_once_at_the_end(capsys):
    model, fitted = Model(), trainer(watch(verbose=True), max_epochs=2)
    fitted.fit(model, ROWS, ROWS)
    fitted.test(model, ROWS, verbose=False)
    assert re.findall(r"Verdict on the (.*) \(", capsys.readouterr().out) == ["last validation", "test"]


def test_the_demo_shows_the_papers_effect():
    reports = [demo.train(method, Path("demo"), 1, figure=False) for method in ("erm", "dro")]
    (erm, dro), repaired = (report.curves for report in reports), reports[0].second_opinion.curves
    worst = erm.worst_group
    assert repaired.group_accuracy[worst, 40] > erm.group_accuracy[worst, 40] + 0.3
    assert 0.15 < erm.group_accuracy[worst, 0] <= dro.group_accuracy[worst, 0] - 0.3
    assert erm.agnostic_gap[worst, 40] < -0.3 and erm.accuracy[40] > erm.accuracy[0]


def test_the_demo_command(capsys):
    assert main(["demo", "--output", "my demo"]) == 0
    assert "--logdir 'my demo'" in capsys.readouterr().out and Image.open("my demo/erm_vs_dro.png").width > 800
    for method in ("erm", "dro"):
        assert events(f"my demo/{method}/version_0").Images("val_selective/curves")


def report_of(**options):
    trainer(callback := watch(**options)).test(Model(), loader(*data(400), batch_size=200), verbose=False)
    return callback.report


def test_a_plain_loop_writes_what_the_callback_writes():
    report = report_of()
    with SummaryWriter("writer") as writer:
        for step in (0, 10):
            for destination in (writer, Path("folder")):
                report.to_tensorboard(destination, step, figure=step == 0)
        for log in (events("writer"), events("folder")):  # while the writer is still open
            assert sorted(log.Tags()["tensors"]) == [
                f"val_selective/{tag}" for tag in ("groups/text_summary", "summary", "verdict/text_summary")
            ]
            written = log.Tensors("val_selective/summary")
            assert sorted(event.step for event in written) == [0, 10] and len(log.Images("val_selective/curves")) == 1
            assert_close(decode(written[1].tensor_proto.string_val[0])["accuracy"], report.curves.accuracy)
            accuracy = report.scalars()["accuracy"]
            assert_close([event.value for event in log.Scalars("val_selective/accuracy")], [accuracy, accuracy])
    with pytest.raises(TypeError, match="logger.experiment"):
        report.to_tensorboard(TensorBoardLogger("."))


@pytest.mark.parametrize("coverage", [0.8, 0.3125])
def test_the_table_as_numbers_is_at_the_very_coverage(coverage):
    x, y, g = data(400)
    logits, columns = Model()(x), report_of().to_frame(coverage).to_dict("list")
    kept = (logits[:, 0] - logits[:, 1]).abs().argsort(descending=True)[: round(400 * coverage)]
    right = (logits.argmax(1) == y).float()
    assert columns["kept"] == g[kept].bincount().tolist()
    assert_close(columns["accuracy"], [right[kept][g[kept] == group].mean() for group in range(4)])
    assert_close(columns["full_sensitivity"], [right[(g == group) & (y == 1)].mean() for group in range(4)])
    with pytest.raises(ValueError, match="exact=False"):
        report_of(exact=False).to_frame(0.3125)


def test_the_interval_of_a_sensitivity_counts_positives_and_their_clusters():
    x, y, g = data(600)
    curves = selective_curves(x[:, 1], y, g, 4, coverages=[1.0, 0.7])
    kept = (x[:, 1].abs() >= x[:, 1].abs().sort().values[180]) & (y == 1)
    intervals = [*zip(curves.group_sensitivity_low[:, 1], curves.group_sensitivity_high[:, 1], strict=True)]
    intervals.append((curves.sensitivity_low[1], curves.sensitivity_high[1]))
    for rows, interval in zip([*(kept & (g == group) for group in range(4)), kept], intervals, strict=True):
        found = int((x[rows, 1] > 0).sum())
        assert_close(interval, binomtest(found, int(rows.sum())).proportion_ci(method="wilson"))
    assert curves.group_positives_kept[:, 1].tolist() == g[kept].bincount().tolist()
    # Five copies of each positive, as one patient's, say no more than the positive alone.
    rows = torch.arange(600).repeat_interleave(1 + 4 * y)
    copies = selective_curves(x[rows, 1], y[rows], g[rows], 4, coverages=[1.0], clusters=rows)
    assert_close(copies.group_sensitivity_low[:, 0], curves.group_sensitivity_low[:, 0])
    assert_close(copies.sensitivity_high[0], curves.sensitivity_high[0])
