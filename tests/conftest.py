import logging
import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, on tiny models
os.environ.setdefault("MPLBACKEND", "agg")

# Looking for doctests would import these, and so change every test. They run in processes of their own.
collect_ignore = ["stand_in_device.py", "stand_in_scenarios.py", "processes"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SELECTIVE_TEST_DATA"):
        pytest.skip("SELECTIVE_TEST_DATA does not name a folder of the real data, which may not be redistributed")
    return Path(os.environ["SELECTIVE_TEST_DATA"])


@pytest.fixture(scope="session")
def waterbirds(real_data):
    """Columns y, place, erm_logit and dro_logit, plus group."""
    import pandas as pd
    import torch

    columns = {
        name: torch.tensor(values.to_numpy())
        for name, values in pd.read_csv(real_data / "waterbirds/predictions.csv").items()
    }
    return {**columns, "group": 2 * columns["y"] + columns["place"]}
