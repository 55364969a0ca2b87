import copy
import math
import pickle
import warnings

import pytest
import torch
from torchmetrics import MetricCollection
from toys import Model, assert_close, assert_same_curves, data, loader, trainer

import lightning_selective as ls
from lightning_selective import functional as F

BATCH = (torch.randn(300, 3, generator=torch.Generator().manual_seed(0)), *data(300, classes=3)[1:])


def point(batch, coverage=0.8, **options):
    return F.selective_curves(*batch, 4, coverages=[coverage], **options)


CASES = {
    "curve": (lambda: ls.SelectiveCurve(4, coverages=[0.8]), lambda b: point(b).group_accuracy),
    "groups": (lambda: ls.GroupSelectiveAccuracy(4, coverage=0.8), lambda b: point(b).group_accuracy[:, 0]),
    "worst": (lambda: ls.WorstGroupAccuracy(4), lambda b: point(b, 1).group_accuracy.nan_to_num(2).min()),
    "gap": (lambda: ls.ReferenceGap(4), lambda b: point(b).agnostic_gap[point(b).worst_group, 0]),
    "named": (
        lambda: ls.ReferenceGap(4, reference="robin_hood", group=2, group_weights=[1, 2, 3, 4]),
        lambda b: point(b, group_weights=[1, 2, 3, 4]).robin_hood_gap[2, 0],
    ),
    "odds": (
        lambda: ls.SelectiveEqualizedOdds(4),
        lambda b: max(rates.max() - rates.min() for rates in (point(b).group_tpr, point(b).group_fpr)),
    ),
    "area": (lambda: ls.RiskCoverageArea(4, per_group=True), lambda b: F.risk_coverage_areas(*b, 4).group_aurc),
    "fairness": (lambda: ls.GroupFairness(4), lambda b: (a := F.group_rates(*b, 4).accuracy).max() - a.min()),
}


def value(result):
    return result["accuracy_difference"] if isinstance(result, dict) else getattr(result, "group_accuracy", result)


def pieces(batch, size):
    return list(zip(*(column.split(size) for column in batch), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_metric_protocol(case):
    build, expected = CASES[case]
    metric = build()
    first, second, third = pieces(BATCH, 100)
    assert_close(value(metric(*first)), expected(first))
    metric = pickle.loads(pickle.dumps(metric))
    metric.update(*second)
    torch.nn.Sequential(metric).to(torch.bfloat16)
    metric = metric.clone()
    assert_close(value(metric(*third)), expected(third))
    for _ in range(2):  # the second is cached
        assert_close(value(metric.compute()), expected(BATCH))
    figure, axes = metric.plot()
    drawn = torch.cat([torch.as_tensor(line.get_ydata()).flatten().double() for line in axes.lines])
    assert axes.figure is figure and ((drawn - expected(BATCH).reshape(-1, 1)).abs() < 1e-5).any(1).all()
    metric.reset()
    for piece in pieces(BATCH, 1):
        metric.update(*piece)
    assert_close(value(metric.compute()), expected(BATCH))


def test_single_logits_are_never_taken_for_probabilities():
    for size in (1, 2):
        metric = ls.WorstGroupAccuracy(1)
        for piece in pieces((torch.tensor([0.2, -3]), torch.tensor([1, 0]), torch.tensor([0, 0])), size):
            metric.update(*piece)
        assert metric.compute() == 1


def test_shapes_do_not_collapse():
    batch = torch.tensor([2.0]), torch.tensor([1]), torch.tensor([0])
    for exact in (True, False):
        metric = ls.SelectiveCurve(1, coverages=[1.0], exact=exact)
        assert metric(*batch).group_accuracy.shape == metric.compute().group_accuracy.shape == (1, 1)
        assert ls.GroupSelectiveAccuracy(1, exact=exact)(*batch).shape == (1,)


def test_a_collection_shares_state_only_where_that_is_right():
    metrics = {name: build() for name, (build, _) in CASES.items() if name != "fairness"}
    others = {
        "ignoring": ls.WorstGroupAccuracy(4, ignore_index=2),
        "fair": ls.GroupFairness(4),
        "fair2": ls.GroupFairness(4),
    }
    collection = MetricCollection({**metrics, **others}, prefix="x_")
    order = BATCH[1].argsort(stable=True)  # so that the first batch has nothing to ignore
    for index, piece in enumerate(pieces([column[order] for column in BATCH], 50)):
        (collection if index % 2 else collection.update)(*piece)
    assert sorted(map(len, collection.compute_groups.values())) == [1, 2, 7]
    results = collection.compute()
    for name in metrics:
        assert_close(value(results[f"x_{name}"]), CASES[name][1](BATCH))
    assert_close(results["x_ignoring"], point(BATCH, 1, ignore_index=2).worst_group_accuracy[0])
    assert_close(results["x_fair2_accuracy_difference"], CASES["fairness"][1](BATCH))


def test_bad_values_wait_for_compute_and_can_be_left_out():
    preds = BATCH[0].clone()
    preds[:7] = math.nan
    for exact in (True, False):
        strict, lax = ls.SelectiveCurve(4, exact=exact), ls.SelectiveCurve(4, exact=exact, validate_args=False)
        for metric in (strict, lax):
            metric.update(preds, *BATCH[1:])
        with pytest.raises(ValueError, match="7 row"):
            strict.compute()
        assert lax.compute().group_count.sum() == 293


def test_state_is_small_private_and_saves():
    metric, confidence = ls.SelectiveCurve(4), torch.rand(300)
    expected = F.selective_curves(*BATCH, 4, confidence=confidence.double())
    for rows in torch.arange(300).split(1):
        buffer = confidence[rows].double() if rows % 2 else confidence[rows]
        metric.update(*(column[rows] for column in BATCH), confidence=buffer)
        buffer.zero_()
    assert len(metric.cells) < 128
    metric.persistent(True)
    restored = ls.SelectiveCurve(4)
    restored.load_state_dict(copy.deepcopy(metric.state_dict()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torchmetrics does not save its count of updates
        assert_same_curves(restored.compute(), expected, 0)

    wide = ls.SelectiveCurve(4)
    wide.update(torch.randn(300, 1000), *BATCH[1:])
    assert sum(piece.untyped_storage().nbytes() for piece in wide.confidence_bits + wide.cells) == 8 * 300


def test_a_metric_can_be_logged_by_a_module():
    class Logs(Model):
        def validation_step(self, batch, batch_idx):
            self.worst(self(batch[0]), *batch[1:])
            self.log("worst", self.worst)

    model, (x, y, g) = Logs(), data()
    model.worst = ls.WorstGroupAccuracy(4, coverage=0.8)
    (logged,) = trainer().validate(model, loader(x, y, g), verbose=False)
    assert_close(logged["worst"], point((model(x), y, g)).worst_group_accuracy[0])


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("scale", [0.01, 0.1, 1, 3, 10, 100])
def test_fixed_memory_points_are_true_and_close(classes, scale):
    rows = 20_000
    logits, target, groups = torch.randn(rows, classes) * scale, torch.randint(2, (rows,)), torch.randint(4, (rows,))
    metric = ls.SelectiveCurve(4, exact=False)
    for piece in pieces((logits, target, groups), 5000):
        metric.update(*piece)
    curves = metric.compute()
    overshoot = curves.coverage - curves.requested_coverage
    assert overshoot.min() >= -1e-6 and overshoot.max() <= 0.005
    exact = F.selective_curves(logits, target, groups, 4, coverages=curves.group_kept.sum(0).double() / rows)
    for field in ("group_kept", "group_kept_correct", "agnostic_accuracy", "robin_hood_accuracy"):
        assert_close(getattr(curves, field), getattr(exact, field), 0)
    assert (F.softmax_response(logits) >= curves.thresholds[:, None]).sum(1).equal(curves.group_kept.sum(0))


def test_fixed_memory_with_weights_and_any_confidence():
    confidence = torch.randn(300).double()
    confidence[:4] = torch.tensor([math.inf, -math.inf, 0, 1e300], dtype=torch.float64)
    curves = ls.SelectiveCurve(4, exact=False, group_weights=[5, 1, 1, 3])(*BATCH, confidence=confidence)
    assert (curves.coverage >= curves.requested_coverage - 1e-6).all()
    assert (confidence >= curves.thresholds[:, None]).sum(1).equal(curves.group_kept.sum(0))
    assert curves.margin_counts.sum() == 300
    area = ls.RiskCoverageArea(4, exact=False)(*BATCH)
    assert_close(area, F.risk_coverage_areas(*BATCH, 4).aurc, 1e-3)


def test_fixed_memory_warns_about_crowding_and_refuses_too_many_groups():
    with pytest.warns(UserWarning, match="crowd into too few bins"):
        ls.SelectiveCurve(4, exact=False)(*BATCH, confidence=1 - torch.rand(300) * 1e-4)
    with pytest.raises(ValueError, match="allows 1,000 groups"):
        ls.SelectiveCurve(10_000, exact=False)


def test_fixed_memory_is_half_a_megabyte_a_group_and_exact_past_float32():
    metric = ls.SelectiveCurve(4, exact=False, coverages=[1.0, 0.5])
    metric.update(torch.tensor([1.0, 2.0]), torch.tensor([1, 1]), torch.tensor([0, 0]))
    assert metric.metric_state["bins"][0].nbytes <= 5 * 500_000  # one for the rows in no group
    metric.metric_state["bins"][0] *= 2**40  # as if that batch had come this often
    metric.update(torch.tensor([3.0]), torch.tensor([0]), torch.tensor([0]))
    assert metric.compute().group_kept[0].tolist() == [2**41 + 1, 2**40 + 1]


@pytest.mark.parametrize("build", [ls.SelectiveCurve, ls.SelectiveMonitor])
def test_fixed_memory_refuses_overlapping_groups(build):
    with pytest.raises(ValueError, match="only group ids"):
        build(4, exact=False).update(*BATCH[:2], torch.rand(300, 4) > 0.5)


@pytest.mark.parametrize("build", [ls.SelectiveCurve, ls.SelectiveMonitor])
@pytest.mark.parametrize("exact", [True, False])
def test_a_score_of_class_1_is_no_confidence_in_either_mode(build, exact):
    logits, rest = BATCH[0][:, 0], (BATCH[1] % 2, BATCH[2])
    for wrong in (logits, logits.sigmoid(), 0.1 + 0.8 * (logits > 0)):
        metric = build(4, exact=exact)
        metric.update(logits, *rest, wrong)
        with pytest.raises(ValueError, match="probability or score of that class"):
            metric.compute()
    metric = build(4, exact=exact)
    metric(torch.tensor([2.0, -2.0] * 4), *(column[:8] for column in rest), torch.tensor([0.6, 0.4] * 4))  # by chance
    metric.update(logits, *rest, logits.abs().sigmoid())
    metric.compute()


def test_a_batch_that_forward_refuses_loses_no_earlier_rows():
    metric = ls.SelectiveCurve(4, exact=False)
    metric(*BATCH)
    with pytest.raises(ValueError, match="must have shape"):
        metric(BATCH[0][:5], *BATCH[1:])
    assert metric.compute().group_count.sum() == 300


@pytest.mark.parametrize("classes", [5, 20])
def test_a_confidence_does_not_depend_on_the_size_of_its_batch(classes):
    logits = 3 * torch.randn(200, classes)
    assert torch.cat([F.softmax_response(piece) for piece in logits.split(7)]).equal(F.softmax_response(logits))
