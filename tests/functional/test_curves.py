import math
import random
from fractions import Fraction

import literal
import numpy as np
import pytest
import torch
from scipy import stats
from toys import as_batch, assert_close, assert_same_curves

from lightning_selective import Groups, evaluate
from lightning_selective import functional as F
from lightning_selective.functional import tensors

INF, NAN = math.inf, math.nan
EXAMPLE = [(c, c != 2, 0) for c in (9, 8, 7, 5, 3, 2)] + [
    (c, bool(right), 1) for c, right in zip((8, 6, 4, 3, 1, 1), (0, 1, 0, 1, 1, 0), strict=True)
]


def curves_of(rows, num_groups, **options):
    batch, confidence = as_batch(rows)
    return F.selective_curves(*batch, num_groups, confidence=confidence, **options)


def random_case(seed):
    rng = random.Random(seed)
    num_groups = rng.randint(1, 5)
    skill = [rng.choice([0, 0.3, 0.6, 0.9, 1]) for _ in range(num_groups)]
    levels = rng.choice([[-INF, -2.5, -0.0, 0.0, 1, INF], range(4), range(-500, 500)])
    present = rng.sample(range(num_groups), rng.randint(1, num_groups))
    rows = [(float(rng.choice(levels)), rng.random() < skill[g], g) for g in rng.choices(present, k=rng.randint(1, 40))]
    return rows, num_groups, [rng.randint(1, 9) for _ in range(num_groups)] if seed % 2 else None


@pytest.mark.parametrize(
    ("coverage", "weights", "expected"),
    [
        (1.0, None, [1, 1, 2 / 3, 5 / 6, 1 / 2, 5 / 6, 1 / 2, 5 / 6, 1 / 2, 1, 1, 1, 1]),
        (0.8, None, [2, 5 / 6, 7 / 10, 5 / 6, 1 / 2, 35 / 41, 7 / 13, 4 / 5, 3 / 5, 1, 2 / 3, 1, 2 / 3]),
        (0.6, None, [3, 3 / 4, 7 / 9, 1, 1 / 2, 35 / 39, 7 / 11, 4 / 5, 3 / 4, 1, 2 / 3, 0, 2 / 3]),
        (0.5, None, [5, 1 / 2, 5 / 6, 1, 1 / 2, 25 / 27, 5 / 7, 5 / 6, 5 / 6, 4 / 5, 1 / 3, 0, 1 / 3]),
        (0.8, [0.9, 0.1], [3, 49 / 60, 47 / 49, 1, 1 / 2, 235 / 243, 47 / 55, 47 / 49, 47 / 49, 1, 2 / 3, 0, 2 / 3]),
    ],
)
def test_worked_example(coverage, weights, expected):
    c = curves_of(EXAMPLE, 2, coverages=[coverage], group_weights=weights)
    fields = (c.thresholds, c.coverage, c.accuracy, c.group_accuracy, c.agnostic_accuracy, c.robin_hood_accuracy)
    assert_close(torch.cat([field.flatten() for field in (*fields, c.group_tpr, c.group_fpr)]), expected)
    assert c.worst_group == 1


@pytest.mark.parametrize("histogram", [False, True])
def test_every_curve_matches_the_literal_definition(histogram, monkeypatch):
    if histogram:  # the path that many rows take on the CPU
        monkeypatch.setattr(tensors, "_MANY_ROWS", 1)
    for seed in range(60):
        rows, num_groups, weights = random_case(seed + 1000 * histogram)
        wanted = [Fraction(k, 20) for k in random.Random(seed).choices(range(1, 21), k=5)]
        curves = curves_of(rows, num_groups, coverages=list(map(float, wanted)), group_weights=weights)
        for at, coverage in enumerate(wanted):
            for field, value in literal.point(rows, num_groups, coverage, weights).items():
                actual = getattr(curves, field)
                assert_close(actual[..., at] if actual.ndim else actual, value)


@pytest.mark.parametrize("seed", range(3))
def test_robin_hood_matches_the_row_by_row_loop(seed):
    rng = np.random.default_rng(seed)
    groups = rng.choice(4, 12_000, p=[0.4, 0.3, 0.2, 0.1])
    margins = rng.normal(np.array([2.0, 1.0, 0.5, -0.2])[groups]).astype(np.float32)
    rows = list(zip(abs(margins).tolist(), (margins > 0).tolist(), groups.tolist(), strict=True))
    curves = curves_of(rows, 4, coverages=[0.95, 0.8, 0.6, 0.3])
    for at, threshold in enumerate(curves.thresholds.tolist()):
        looped = literal.robin_hood_loop(rows, 4, threshold)
        assert sum(left > 300 for _, left in looped) >= 2
        for closed, (accuracy, left) in zip(curves.robin_hood_accuracy[:, at], looped, strict=True):
            assert left == 0 or abs(closed - accuracy) <= 1 / left + 0.001  # the loop moves in steps of one row


def test_areas_match_the_literal_definition():
    for seed in range(80):
        rows, num_groups, weights = random_case(seed)
        batch, confidence = as_batch(rows)
        areas = F.risk_coverage_areas(*batch, num_groups, confidence=confidence, group_weights=weights)
        assert_close([areas.aurc, areas.augrc], literal.areas(rows, num_groups, weights))
        for g in range(num_groups):
            own = [row for row in rows if row[2] == g]
            assert_close([areas.group_aurc[g], areas.group_augrc[g]], literal.areas(own, num_groups))


def test_row_order_never_matters():
    for seed in range(20):
        rows, num_groups, weights = random_case(seed)
        shuffled = random.Random(seed).sample(rows, len(rows))
        assert_same_curves(*(curves_of(r, num_groups, group_weights=weights) for r in (rows, shuffled)), tolerance=0)
    for target in ([0, 0, 1, 1], [1, 0, 1, 0], [1, 1, 0, 0]):
        assert F.risk_coverage_areas(2 * torch.ones(4), torch.tensor(target), torch.zeros(4).long(), 1)[:2] == (
            0.5,
            0.25,
        )


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("weights", [None, [0.3]])
def test_coverages_allow_for_rounding(kind, weights):
    rows = [(c, True, 0) for c in range(100)]
    curves = curves_of(rows, 1, coverages=kind([k / 100 for k in range(1, 101)]), group_weights=weights)
    assert curves.group_kept[0].tolist() == list(range(1, 101))
    assert curves_of(rows, 1, coverages=[0.0700001, 1e-20]).group_kept.tolist() == [[8, 1]]


def test_intervals_are_wilsons_even_on_a_tiny_group():
    curves = curves_of([(c, c % 3 > 0, 0) for c in range(20)] + [(30, True, 1)], 3, coverages=[1.0])
    for group, (correct, rows) in enumerate([(13, 20), (1, 1)]):
        expected = stats.binomtest(correct, rows).proportion_ci(method="wilson")
        assert_close([curves.group_accuracy_low[group, 0], curves.group_accuracy_high[group, 0]], expected)
    assert curves.group_accuracy_low[2].isnan().all()


def test_margin_histogram_matches_numpy():
    logits, target, groups = torch.randn(3000) * 3, torch.randint(2, (3000,)), torch.randint(3, (3000,))
    curves = F.selective_curves(logits, target, groups, 3)
    margins = (logits / 2 * (2 * target - 1)).clamp(curves.margin_edges[0], curves.margin_edges[-1])
    for group in range(3):
        assert (
            curves.margin_counts[group].tolist()
            == np.histogram(margins[groups == group], curves.margin_edges)[0].tolist()
        )


def test_known_traps():
    zeros = torch.zeros(3).long()
    saturated = F.selective_curves(
        torch.tensor([20.0, 30, 40]), torch.tensor([0, 1, 1]), zeros, 1, coverages=[1 / 3, 2 / 3, 1]
    )
    assert_close(saturated.accuracy, [1, 1, 2 / 3])
    assert F.selective_curves(2 * torch.ones(2), zeros[:2], torch.tensor([2, 2]), 3).group_count.tolist() == [0, 0, 2]
    labels = torch.tensor([0, 0, 0, 1])
    collapsed = F.selective_curves(-torch.ones(4), labels, labels, 2, coverages=[1])
    assert (collapsed.accuracy, collapsed.worst_group_accuracy) == (0.75, 0)
    halves = [(1, True, 0), (1, True, 0), (1, True, 1), (1, False, 1)]
    assert_close(curves_of(halves, 2, group_weights=[0.9, 0.1]).accuracy[0], 0.95)


def test_a_group_of_weight_zero_is_still_reported():
    curves = curves_of([(5, True, 0), (4, False, 0), (1, True, 1)], 2, coverages=[1, 0.99], group_weights=[1, 0])
    assert_close(curves.group_accuracy, [[0.5, 0.5], [1, NAN]])
    assert_close(curves.robin_hood_accuracy[:, 0], [0.5, 1])
    with pytest.raises(ValueError, match="0 for every group that has rows"):
        curves_of([(1, True, 1)], 2, group_weights=[1, 0])


def test_no_rows_and_ignored_rows():
    empty = F.selective_curves(torch.ones(0), torch.ones(0).long(), torch.ones(0).long(), 2)
    assert empty.accuracy.isnan().all() and empty.thresholds.isnan().all() and empty.group_count.sum() == 0
    preds, target, groups = torch.randn(30, 3), torch.randint(3, (30,)), torch.randint(2, (30,))
    padded = (
        torch.cat([preds, torch.full((5, 3), NAN)]),
        torch.cat([target, torch.full((5,), -1)]),
        groups.repeat(2)[:35],
    )
    for weights in (None, [1, 3]):
        expected = F.selective_curves(preds, target, groups, 2, group_weights=weights)
        assert_same_curves(F.selective_curves(*padded, 2, ignore_index=-1, group_weights=weights), expected, 0)


@pytest.mark.parametrize(
    "confidence", [1 - torch.tensor([1e-12, 2e-12, 3e-12]).double() * 1e3, 2**40 - torch.arange(3)]
)
def test_wide_confidences_keep_their_order(confidence):
    rows = 2 * torch.ones(3), torch.tensor([1, 0, 0]), torch.zeros(3).long()
    assert F.selective_curves(*rows, 1, confidence=confidence, coverages=[1 / 3]).accuracy == 1


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_softmax_response_matches_its_formula(classes):
    logits = torch.randn(200, classes).double() * 2
    top = logits.softmax(1).amax(1)
    expected = (top / (1 - top)).log() / 2 + math.log(classes - 1) / 2
    assert_close(F.softmax_response(logits.float()), expected, 1e-5)
    assert_close(F.softmax_response(logits.softmax(1), input_type="probabilities"), expected, 1e-9)


def test_softmax_response_at_the_extremes():
    logits = torch.tensor([[INF, 0, 0], [INF, INF, 0], [-INF, -INF, -INF], [0, -INF, -INF], [100, 0, -INF]])
    assert_close(F.softmax_response(logits), [INF, math.log(2) / 2, 0, INF, 50 + math.log(2) / 2], 1e-5)
    assert F.softmax_response(torch.tensor([[INF, INF], [-INF, 1]])).tolist() == [0, INF]
    assert F.softmax_response(torch.tensor([[3.0], [-3.0]]).bfloat16()).dtype == torch.float32
    assert len(F.softmax_response(torch.randn(10_000, 5).bfloat16() * 20).unique()) > 5000
    for tied in (torch.zeros(1), torch.zeros(1, 2), torch.zeros(1, 3)):  # the lowest class wins
        assert F.selective_curves(tied, torch.tensor([0]), torch.tensor([0]), 1, input_type="logits").accuracy[0] == 1


def test_mc_dropout_confidence():
    preds, samples = torch.randn(20, 3), torch.randn(10, 20, 3)
    expected = 1 / samples.double().softmax(2)[:, torch.arange(20), preds.argmax(1)].std(0)
    assert_close(F.mc_dropout_confidence(preds, samples), expected, 1e-4)
    assert F.mc_dropout_confidence(preds, preds.expand(10, -1, -1)).eq(INF).all()
    sure = F.mc_dropout_confidence(torch.tensor([20.0, 25.0]), torch.tensor([[19.0, 24.0], [21.0, 26.0]]))
    assert sure[0] < sure[1] < INF


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"preds": [0.1, 0.2]}, TypeError, "`preds` must be a tensor"),
        ({"preds": torch.tensor([1, 0])}, TypeError, "not class ids"),
        ({"preds": torch.ones(2, 2, 2)}, ValueError, "`preds` must have shape"),
        ({"preds": torch.tensor([NAN, NAN])}, ValueError, "2 row.* NaN logits"),
        ({"preds": torch.tensor([[NAN, 0, 1], [0, 0, 2]])}, ValueError, "1 row.* NaN logits"),
        ({"preds": torch.tensor([3.0, 0.5]), "input_type": "probabilities"}, ValueError, "1 row.* not probabilities"),
        ({"preds": torch.full((2, 2), 0.9), "input_type": "probabilities"}, ValueError, "2 row.* not probabilities"),
        ({"target": torch.tensor([0])}, ValueError, r"`target` must have shape \[2\]"),
        ({"target": torch.tensor([0, 2])}, ValueError, "`target` has 1 row"),
        ({"target": torch.tensor([1.5, 1])}, ValueError, "`target` has 1 row"),
        ({"groups": torch.tensor([3, -1])}, ValueError, "`groups` has 2 row"),
        ({"groups": torch.tensor([2**32, 0])}, ValueError, "`groups` has 1 row"),
        ({"groups": torch.tensor([0, NAN])}, ValueError, "Every row needs a group"),
        ({"confidence": torch.tensor([NAN, INF])}, ValueError, "`confidence` has 1 NaN"),
        ({"coverages": [80]}, ValueError, r"`coverages` must be in \(0, 1\]"),
        ({"coverages": 0.8}, TypeError, "`coverages` must be a flat sequence"),
        ({"group_weights": [1, 1]}, ValueError, "each of the 3 groups"),
        ({"group_weights": [1, -1, 1]}, ValueError, "non-negative"),
        ({"input_type": "auto"}, ValueError, "`input_type` must be one of"),
        ({"num_groups": 10**9}, ValueError, "between 1 and 100,000"),
        ({"num_groups": 10**5, "coverages": [0.5] * 1000}, ValueError, "above the limit"),
    ],
)
def test_bad_input(change, error, message):
    good = {"preds": 2 * torch.ones(2), "target": torch.tensor([0, 1]), "groups": torch.tensor([0, 2]), "num_groups": 3}
    with pytest.raises(error, match=message):
        F.selective_curves(**{**good, **change})


@pytest.mark.parametrize(("name", "value"), [("target", -1), ("target", 2), ("groups", -1), ("groups", 3)])
def test_one_bad_row_among_many_is_found_or_left_out(name, value):
    """Large batches on the CPU are encoded in pieces, and by a shortcut where a piece is clean."""
    generator, size, bad = torch.Generator().manual_seed(0), 150_000, 100_000
    batch = {
        "preds": torch.randn(size, 2, generator=generator),
        "target": torch.randint(2, (size,), generator=generator),
        "groups": torch.randint(3, (size,), generator=generator),
    }
    batch[name][bad] = value
    with pytest.raises(ValueError, match=f"`{name}` has 1 row"):
        F.selective_curves(**batch, num_groups=3)
    curves = F.selective_curves(**batch, num_groups=3, validate_args=False)
    preds, target, groups = (np.delete(column.numpy(), bad, axis=0) for column in batch.values())
    assert curves.group_count.tolist() == np.bincount(groups).tolist()
    assert curves.group_count_correct.tolist() == np.bincount(groups[preds.argmax(1) == target]).tolist()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("patients", "copies", "id_step"), [(30_000, 3, 1), (40, 4_000, 2**50)])
def test_copies_within_a_cluster_add_no_certainty(patients, copies, id_step, overlap):
    torch.manual_seed(0)
    logits, target = torch.randn(patients), torch.randint(2, (patients,))
    target[::7] = -100
    groups = torch.rand(patients, 3) < 0.6 if overlap else torch.randint(3, (patients,))
    copy_of = torch.randperm(patients * copies) % patients
    coverages = [0.5, 1.0, 0.8]
    once = F.selective_curves(logits, target, groups, 3, coverages=coverages)
    copied = F.selective_curves(
        logits[copy_of], target[copy_of], groups[copy_of], 3, coverages=coverages, clusters=copy_of * id_step
    )
    for field in ("group_accuracy_low", "group_accuracy_high", "group_sensitivity_low", "sensitivity_high"):
        torch.testing.assert_close(getattr(copied, field), getattr(once, field), equal_nan=True)
    assert copied.group_design_effect[:, 0].flatten().tolist() == pytest.approx([copies] * 6)


def test_the_clusters_ids_change_nothing():
    torch.manual_seed(0)
    image = torch.randint(20, (200_000,))
    logits = torch.randn(200_000) + image / 10
    batch = (logits, torch.ones_like(image), image % 2, 2)
    first, second = (F.selective_curves(*batch, clusters=ids) for ids in (image, -image))
    assert first.group_design_effect.max() > 100
    torch.testing.assert_close(first._asdict(), second._asdict(), equal_nan=True)


def test_clustered_rows_in_no_group_count_in_no_groups_interval():
    torch.manual_seed(0)
    table = {"flag": torch.arange(600) % 3 == 0, "patient": torch.arange(600) // 6}
    logits, target = torch.randn(600), torch.randint(2, (600,))
    curves = evaluate(logits, target, Groups(flags=["flag"], cluster="patient"), table=table).curves
    expected = F.selective_curves(logits, target, table["flag"][:, None], 1, clusters=table["patient"])
    torch.testing.assert_close(curves.group_accuracy_low[0], expected.group_accuracy_low[0], equal_nan=True)


def test_the_areas_of_overlapping_groups_are_those_of_their_own_rows():
    logits, target, members = 3 * torch.randn(200), torch.randint(2, (200,)), torch.rand(200, 3) < 0.5
    target[::7] = -100
    areas = F.risk_coverage_areas(logits, target, members, 3)
    for group, own in enumerate(members.T):
        alone = F.risk_coverage_areas(logits[own], target[own], 0 * target[own], 1)
        assert_close([areas.group_aurc[group], areas.group_augrc[group]], [alone.aurc, alone.augrc])


def test_a_large_batch_gives_the_same_in_pieces(monkeypatch):
    batch = torch.randn(3000, 3), torch.randint(3, (3000,)), torch.rand(3000, 2) < 0.5, 2
    others = {"confidence": torch.randn(3000), "clusters": torch.randint(900, (3000,))}
    curves, rates = F.selective_curves(*batch, **others), F.group_rates(*batch)
    monkeypatch.setattr("lightning_selective.functional.rows._CACHED_VALUES", 1)
    assert_same_curves(F.selective_curves(*batch, **others), curves, tolerance=0)
    assert F.group_rates(*batch).ppv.equal(rates.ppv)


def test_softmax_response_raises_on_bad_scores_or_gives_nan():
    logits, chances = torch.tensor([NAN, 4.0]), torch.tensor([0.2, 0.9])
    with pytest.raises(ValueError, match="1 row.* NaN logits"):
        F.softmax_response(logits)
    assert_close(F.softmax_response(logits, validate_args=False), [NAN, 2])
    assert F.softmax_response(chances, validate_args=False).isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_groups": 2.0}, "`num_groups` must be an integer"),
        ({"coverages": []}, "`coverages` is empty"),
        ({"coverages": [0.5, NAN]}, "`coverages` must be in"),
        ({"target": torch.ones(2, dtype=torch.cfloat)}, "must be real"),
        ({"target": torch.ones(2, device="meta")}, "is on meta"),
        ({"clusters": torch.ones(2)}, "`clusters` must be integer"),
        ({"groups": torch.ones(2, 2)}, "boolean of shape"),
        ({"groups": torch.ones(2, 2).bool(), "group_weights": [1, 2]}, "2 of them are in none or in several"),
    ],
)
def test_bad_options_and_columns(change, message):
    batch = {"preds": torch.tensor([2.0, -3.0]), "target": torch.tensor([0, 1]), "groups": torch.tensor([0, 1])}
    with pytest.raises((TypeError, ValueError), match=message):
        F.selective_curves(**batch | {"num_groups": 2} | change)


@pytest.mark.parametrize("weights", [None, [1]])
def test_negative_zeros_among_many_rows_tie_with_zeros(weights):
    logits = torch.tensor([[0.0, -0.0, 0.0], [-0.0, 0.0, 0.0], [-0.0, -0.0, 0.0], [0.0, 0.0, -0.0], [3.0, 0.0, 0.0]])
    zeros = torch.zeros(50_000, dtype=torch.long)
    curves = F.selective_curves(logits.repeat(10_000, 1), zeros, zeros, 1, coverages=[1, 0.5], group_weights=weights)
    assert curves.group_kept.tolist() == [[50_000, 50_000]] and curves.group_count == 50_000
