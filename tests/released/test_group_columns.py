"""The tables of a pickled callback give the same groups, though each release coded its columns in another way."""

import gzip
import pickle

import pytest
import torch
from toys import Model, data, loader, trainer

from released import FIXTURES

# Each fixture is a pickled SelectiveCallback(groups=..., dataset_groups={"val": ...}), with these:
#   Groups({"stage": [1, 2, 3, "unknown"], "yn": ["yes", "no"], "h": [0.5, 1.5], "w": [7, 8]}, flags=["f"], cluster="c")
#   stage  1      2      "unknown"  None
#   yn     "yes"  "no"   "no"       None
#   h      "0.5"  "1.5"  "1.5"      None
#   w      7      8      None       8
#   f      0.2    0.7    None       1.0
#   c      1.0    1.0    NaN        2.0


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_each_kind_of_column_keeps_its_rows(version):
    callback = pickle.loads(gzip.decompress((FIXTURES / f"group_columns_{version}.pickle.gz").read_bytes()))
    trainer(callback).validate(Model(), loader(*data(4)[:2]), verbose=False)
    assert callback.curves.group_count.tolist() == [1, 1, 0, 1, 1, 2, 1, 2, 1, 2, 2]
    assert len(torch.unique(callback.report.held_out.clusters)) == 3


def test_a_monitor_whose_clusters_were_ignored_says_that_its_rows_lack_them():
    # The fixture is a SelectiveMonitor(Groups(cluster="patient")) that was given these rows.
    rows = torch.tensor([2.0, -1.0, 3.0, 1.0]), torch.tensor([1, 0, 0, 1]), {"patient": [7, 7, 8, 9]}
    monitor = pickle.loads(gzip.decompress((FIXTURES / "cluster_monitor_0.3.0.pickle.gz").read_bytes()))
    assert monitor.compute().curves.group_count_correct.tolist() == [1, 2]
    monitor.update(*rows)
    assert monitor.compute().curves.group_count_correct.tolist() == [2, 4]
    assert "4 without 'patient'" in monitor.compute().reading
