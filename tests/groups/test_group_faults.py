"""Groups and clusters mean what the user meant, and no report or callback stores cluster ids."""

import io
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader
from toys import Model, assert_close, assert_same_curves, data, loader, trainer

from lightning_selective import BalancedHead, Groups, SelectiveCallback, SelectiveMonitor, evaluate

# Each of 150 patients has four copies of one row.
X, Y, G = (column.repeat_interleave(4, 0) for column in data(150))
LOGITS = Model()(X).detach()
PATIENT = 7_654_321_000 + 13 * torch.arange(150).repeat_interleave(4)
NAMES = [f"MRN-{patient}" for patient in PATIENT.tolist()]
ALONE = Groups(cluster="patient")


def callback_for(groups, **options):
    return SelectiveCallback(groups=groups, figure=False, verbose=False, **options)


def through_evaluate(patients):
    return evaluate(LOGITS, Y, ALONE, table={"patient": patients})


def through_a_monitor(patients):
    monitor = pickle.loads(pickle.dumps(SelectiveMonitor(ALONE)))
    for start in range(0, 600, 50):  # Some patients are in two batches.
        rows = slice(start, start + 50)
        monitor.update(LOGITS[rows], Y[rows], {"patient": patients[rows]})
    return monitor.compute()


def through_a_table(patients, **options):
    callback = pickle.loads(pickle.dumps(callback_for(ALONE, dataset_groups={"val": {"patient": patients}}, **options)))
    trainer(callback).validate(Model(), loader(X, Y, batch_size=50), verbose=False)
    return callback.report


def through_the_batch(patients):
    callback = callback_for(ALONE)
    rows = [{0: X[row], 1: Y[row], "patient": patients[row]} for row in range(600)]
    trainer(callback).validate(Model(), DataLoader(rows, 50), verbose=False)
    return callback.report


@pytest.mark.parametrize("patients", [PATIENT, NAMES], ids=["numbers", "text"])
@pytest.mark.parametrize("run", [through_evaluate, through_a_monitor, through_a_table, through_the_batch])
def test_a_cluster_alone_counts_as_clusters_do(run, patients):
    report = run(patients)
    assert report.group_names == ("class 0", "class 1") and "clustered by 'patient'" in report.reading
    assert_close(report.curves.group_accuracy_low, evaluate(LOGITS, Y, clusters=PATIENT).curves.group_accuracy_low)
    assert (report.curves.group_accuracy_low[:, 0] < evaluate(LOGITS, Y).curves.group_accuracy_low[:, 0]).all()


def test_a_cluster_alone_reaches_the_repair():
    report = through_a_table(PATIENT, repair=True)
    for variant in (report.second_opinion, report.refit):
        assert len(variant.held_out.clusters.unique()) == 150


WARD = 1 + G % 2


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (WARD, [1, 2]),
        ((WARD + 2018).numpy(), [2019, 2020]),
        (WARD.double()[:, None], [1, 2]),
        ((WARD * 10**9).tolist(), [10**9, 2 * 10**9]),
        (pd.Series(pd.Categorical(WARD.tolist(), [5, 2, 1])), [1, 2]),
        (pa.array(WARD.tolist()), [1, 2]),
    ],
)
def test_the_groups_are_the_codes_that_occur(column, values):
    report = evaluate(LOGITS, Y, column)
    assert report.group_names == tuple(f"group {value}" for value in values)
    assert_same_curves(report.curves, evaluate(LOGITS, Y, WARD - 1, num_groups=2).curves)
    assert (evaluate(LOGITS, Y, column, cross_with_label=True).curves.group_count > 0).tolist() == [True] * 4


def test_codes_are_positions_if_their_number_or_names_are_given():
    for given in ({"num_groups": 3}, {"group_names": list("abc")}):
        assert evaluate(LOGITS, Y, WARD, **given).curves.group_count.tolist() == WARD.bincount().tolist()
    assert evaluate(LOGITS, Y, WARD - 1, cross_with_label=True).group_names[3] == "group 3"
    for missing in (-1, np.nan):
        with pytest.raises(ValueError, match="1 row.*missing"):
            evaluate(LOGITS, Y, [missing, *WARD[1:].tolist()])
    with pytest.raises(ValueError, match="masked"):
        evaluate(LOGITS, Y, np.ma.masked_equal(WARD.numpy(), 2))


def test_a_head_is_the_same_for_any_codes():
    from_0, years = (BalancedHead().fit(X, LOGITS, Y, WARD + shift) for shift in (-1, 2018))
    assert_close(years.weight, from_0.weight)


def test_numbers_in_a_batch_are_values_and_not_positions():
    callback, stage = callback_for(Groups({"stage": [1, 2, 3, "unknown"]})), 1 + G % 3
    rows = [{0: X[row], 1: Y[row], "stage": stage[row]} for row in range(600)]
    trainer(callback).validate(Model(), DataLoader(rows, 50), verbose=False)
    assert callback.curves.group_count.tolist() == [*stage.bincount()[1:].tolist(), 0]


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


def everything_stored(patients):
    monitor = SelectiveMonitor(ALONE)
    monitor.update(LOGITS, Y, {"patient": patients})
    callback = callback_for(ALONE, dataset_groups={"val": {"patient": patients}})
    trainer(callback).validate(Model(), loader(X, Y), verbose=False)
    labelled = evaluate(LOGITS, torch.stack([Y, 1 - Y], 1), labels=["a", "b"], clusters=patients)
    return [monitor.compute(), callback, callback.state_dict(), callback.report, labelled]


@pytest.mark.parametrize("patients", [PATIENT, PATIENT.double().numpy(), NAMES], ids=["whole", "float", "text"])
def test_no_id_nor_its_hash_is_stored(patients):
    in_memory = ALONE.to_tensor("patient", patients)[0].numpy().tobytes()
    for thing in everything_stored(patients):
        for content in (saved(thing), pickle.dumps(thing)):
            assert in_memory not in content and b"7654321" not in content, type(thing)


def test_a_pickled_report_has_codes_from_0_and_the_same_certificate():
    patients = PATIENT.masked_fill(torch.arange(600) < 40, -(2**63))  # The first rows have no cluster.
    report = evaluate(LOGITS + 3 * torch.eye(2)[Y], Y, G, clusters=patients)
    opened = pickle.loads(pickle.dumps(report))
    assert opened.held_out.clusters[40:].tolist() == torch.arange(140).repeat_interleave(4).tolist()
    assert str(opened.certify(accuracy=0.6)) == str(report.certify(accuracy=0.6))


def test_a_saved_monitor_joins_later_rows_to_its_clusters():
    monitor = SelectiveMonitor(4)
    monitor.update(LOGITS[::2], Y[::2], G[::2], clusters=PATIENT[::2])
    monitor.compute()
    resumed = torch.load(io.BytesIO(saved(monitor)), weights_only=False)
    resumed.update(LOGITS[1::2], Y[1::2], G[1::2], clusters=PATIENT[1::2])
    assert_same_curves(resumed.compute().curves, evaluate(LOGITS, Y, G, clusters=PATIENT).curves)
