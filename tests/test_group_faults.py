"""Groups and clusters mean what the user meant, and cluster ids are never stored."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from toys import Model, assert_close, assert_same_curves, data, loader, trainer

from lightning_selective import Groups, SelectiveCallback, SelectiveCurve, SelectiveMonitor, evaluate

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
        assert len(variant.held_out.rows.clusters.unique()) == 150


WARD = 1 + G % 2


def test_codes_are_positions_if_their_number_or_names_are_given():
    for given in ({"num_groups": 3}, {"group_names": list("abc")}):
        assert evaluate(LOGITS, Y, WARD, **given).curves.group_count.tolist() == WARD.bincount().tolist()
    for missing in (-1, np.nan):
        with pytest.raises(ValueError, match="1 row.*missing"):
            evaluate(LOGITS, Y, [missing, *WARD[1:].tolist()])
    with pytest.raises(ValueError, match="missing"):
        evaluate(LOGITS, Y, np.ma.masked_equal(WARD.numpy(), 2))


def test_numbers_in_a_batch_are_values_and_not_positions():
    callback, stage = callback_for(Groups({"stage": [1, 2, 3, "unknown"]})), 1 + G % 3
    rows = [{0: X[row], 1: Y[row], "stage": stage[row]} for row in range(600)]
    trainer(callback).validate(Model(), DataLoader(rows, 50), verbose=False)
    assert callback.curves.group_count.tolist() == [*stage.bincount()[1:].tolist(), 0]


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def filled(metric, patients):
    metric.persistent(True)
    for rows in (slice(0, 250), slice(250, 600)):
        metric.update(LOGITS[rows], Y[rows], G[rows], clusters=patients[rows])
    return metric


def everything_stored(patients):
    monitor = SelectiveMonitor(ALONE)
    monitor.update(LOGITS, Y, {"patient": patients})
    callback = callback_for(ALONE, dataset_groups={"val": {"patient": patients}})
    trainer(callback).validate(Model(), loader(X, Y), verbose=False)
    labelled = evaluate(LOGITS, torch.stack([Y, 1 - Y], 1), labels=["a", "b"], clusters=patients)
    stored = [monitor.compute(), monitor, callback, callback.state_dict(), callback.report, labelled]
    if isinstance(patients, torch.Tensor):
        metrics = [filled(metric, patients) for metric in (SelectiveMonitor(4), SelectiveCurve(4))]
        stored += [*metrics, *(torch.nn.Sequential(metric).state_dict() for metric in metrics)]
    return stored


@pytest.mark.parametrize("patients", [PATIENT, PATIENT.double().numpy(), NAMES], ids=["whole", "float", "text"])
def test_no_id_nor_its_hash_is_stored(patients):
    in_memory = ALONE.to_tensor("patient", patients)[0].numpy().tobytes()
    for thing in everything_stored(patients):
        for content in (saved(thing), pickle.dumps(thing)):
            assert in_memory not in content and b"7654321" not in content, type(thing)


def test_stored_codes_give_the_same_results_but_take_no_more_rows():
    patients = PATIENT.masked_fill(torch.arange(600) < 40, -(2**63))  # The first rows have no cluster.
    monitor, loaded = filled(SelectiveMonitor(4), patients), SelectiveMonitor(4)
    loaded.load_state_dict(monitor.state_dict())
    report = monitor.compute()
    codes = pickle.loads(pickle.dumps(report)).held_out.rows.clusters
    assert codes[40:].tolist() == torch.arange(140).repeat_interleave(4).tolist()
    for restored in (loaded, pickle.loads(pickle.dumps(monitor))):
        assert_same_curves(restored.compute().curves, report.curves)
        restored.update(LOGITS, Y, G, clusters=patients)
        with pytest.raises(ValueError, match="cannot be matched to its clusters"):
            restored.compute()
        restored.reset()
        assert_same_curves(filled(restored, patients).compute().curves, report.curves)


def test_saving_or_copying_a_monitor_leaves_its_clusters_joinable():
    monitor = SelectiveMonitor(4)
    monitor.persistent(True)
    monitor.update(LOGITS[::2], Y[::2], G[::2], clusters=PATIENT[::2])
    saved([monitor, monitor.state_dict()])
    for each in (copy.deepcopy(monitor), monitor):
        each.update(LOGITS[1::2], Y[1::2], G[1::2], clusters=PATIENT[1::2])
        assert_same_curves(each.compute().curves, evaluate(LOGITS, Y, G, clusters=PATIENT).curves)
