"""Groups from tables, rules and bands, and how a column's values are read."""

import copy
import io
import json
import math
import pickle
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from toys import quiet

from lightning_selective import Groups, SelectiveCallback
from lightning_selective.groups.tables import read_tables


def members(groups, table):
    """Each group's rows, read as the callback and then the monitor do. An unlisted value raises."""
    columns = {key: groups.to_tensor(key, groups.to_tensor(key, table[key])) for key in groups.keys}
    assigned = groups.assign(columns, torch.zeros(0), 0)
    if assigned.unlisted.any():
        raise ValueError(groups.unlisted_message(groups.keys[0], int(assigned.unlisted.sum())))
    return [column.nonzero()[:, 0].tolist() for column in assigned.groups.T]


FRAME = pd.DataFrame(
    {
        "text": ["b", None, "a", "b", " "],
        "category": pd.Categorical(["y", "x", None, "y", "x"], ["y", "x", "unused"]),
        "truth": pd.array([True, False, None, True, True], "boolean"),
        "whole": [10, 9, math.nan, -1, 9],
        "half": np.array([0.1, 1.5, 1, 0.1, math.nan], np.float32),
        "code": ["1.10", "1.1", "2", "2", "1.1"],
        "day": pd.to_datetime(["2024-01-02", None, "2023-05-06", "2024-01-02", "2024-01-02"]),
    }
)
FOUND = {
    "text": {"a": [2], "b": [0, 3]},
    "category": {"x": [1, 4], "y": [0, 3]},
    "truth": {False: [1], True: [0, 3, 4]},
    "whole": {-1: [3], 9: [1, 4], 10: [0]},
    "half": {0.1: [0, 3], 1.0: [2], 1.5: [1]},
    "code": {"1.1": [1, 4], "1.10": [0], "2": [2, 3]},
    "day": {"2023-05-06": [2], "2024-01-02": [0, 3, 4]},
}
TABLES = {
    "frame": FRAME,
    "arrow": pa.concat_tables([pa.Table.from_pandas(FRAME[:2]), pa.Table.from_pandas(FRAME[2:])]),
    "arrays": {key: FRAME[key].to_numpy() for key in FRAME},
    "lists": {key: list(FRAME[key].to_numpy()) for key in FRAME},
}


@pytest.mark.parametrize("kind", TABLES)
def test_from_table_lists_the_sorted_values(kind):
    groups = Groups.from_table(TABLES[kind], list(FOUND))
    assert groups.names == tuple(f"{key}={value}" for key in FOUND for value in FOUND[key])
    for table in TABLES.values():
        with quiet():
            assert members(groups, table) == [rows for found in FOUND.values() for rows in found.values()]


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int16", "Int64", "str", "tensor"])
def test_rules_against_pandas(dtype):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(-3, 90, 500), "sex": rng.choice(["F", "M", None], 500)})
    frame["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 24 * 90, 500), "h")
    frame["smoker"] = rng.choice([0.2, 0.7, math.nan], 500)
    age, sex, seen = frame["age"], frame["sex"], frame["seen"]
    cases = {
        "older men": ({"sex": "M", "age": (70, None)}, (sex == "M") & (age >= 70)),
        "young": ({"age": [None, 17.5]}, age < 17.5),
        "middle": ({"age": (17.5, 70)}, (age >= 17.5) & (age < 70)),
        "seventy": ({"age": 70}, age == 70),
        "no sex": ({"sex": None}, sex.isna()),
        "February": ({"seen": (date(2020, 2, 1), "2020-03-01")}, seen.dt.month == 2),
        "not smoking": ({"smoker": False, "sex": "F"}, (frame["smoker"] < 0.5) & (sex == "F")),
    }
    groups = Groups(flags=["smoker"], rules={name: rule for name, (rule, _) in cases.items()})
    table = {**frame, "age": torch.tensor(age.to_numpy()) if dtype == "tensor" else age.astype(dtype)}
    table["seen"] = seen.astype(str) if dtype == "str" else seen
    assert members(groups, table)[1:] == [np.flatnonzero(rows).tolist() for _, rows in cases.values()]


def test_bands_as_values_and_whether_rules_overlap():
    groups = Groups.from_table({"dose": [0.7, 0.1, None, 2]}, cuts={"dose": [0.7, 2]})
    assert groups.names == ("dose<0.7", "0.7<=dose<2", "dose>=2") and not groups.overlaps
    assert members(groups, {"dose": torch.tensor([0.7, -1, math.nan, 2])}) == [[1], [0], [3]]
    assert not Groups(rules={"a": {"x": (0, 5), "y": 1}, "b": {"x": 5}, "c": {"x": None}}).overlaps
    assert Groups(rules={"a": {"x": (0, 5)}, "b": {"x": 4}}).overlaps
    assert Groups(rules={"a": {"x": 1}, "b": {"y": 2}}).overlaps


@pytest.mark.parametrize(
    ("listed", "column", "expected"),
    [
        ([1, 2, 3, "unknown"], [3, 1, 2], [[1], [2], [0], []]),
        ([1, 2, 3, "unknown"], np.array([3.0, math.nan, 1]), [[2], [], [0], []]),
        ([1, 2, 3, "unknown"], [3, "unknown", "1"], [[2], [], [0], [1]]),
        ([10, 20, "unknown"], torch.tensor([20, 10]), [[1], [0], []]),
        ([1.0, 2.0, math.nan], torch.tensor([2, 1, math.nan]), [[1], [0], [2]]),
        (["yes", "no"], torch.tensor([True, False, False]), [[0], [1, 2]]),
        (["yes", "no"], [True, None, False], [[0], [2]]),
        ([0.5, 1.5], torch.tensor([1.5, 0.5, math.nan]), [[1], [0]]),
        ([0.5, 1.5], torch.tensor([1.5, 0.5]).bfloat16(), [[1], [0]]),
        ([1, 2, 3, "unknown"], torch.tensor([3, 1, 2]), [[1], [2], [0], []]),
        ([2, 1, "other"], torch.tensor([1.0, 2.0]), [[1], [0], []]),
        (["no", "yes"], torch.tensor([1, 0]), [[1], [0]]),
        (["F", "M"], np.ma.masked_equal([1, 7, 0], 7), [[2], [0]]),
        ([0.1, 1, 0], torch.tensor([1, 0, 0.1]), [[2], [0], [1]]),
        (["F", "M"], torch.tensor([1, -1, 0]), [[2], [0]]),
        (["F", "M"], [1, None, 0], [[2], [0]]),
        (["0", "1", "2+"], torch.tensor([2, 0, 1]), [[1], [2], [0]]),
    ],
)
def test_values_are_read_as_values(listed, column, expected):
    with quiet():
        assert members(Groups({"x": listed}), {"x": column}) == expected


@pytest.mark.parametrize(
    ("listed", "column"),
    [
        ([1, 2, 3, "unknown"], torch.tensor([1, 0])),
        ([1, 2, 3, "unknown"], np.array([1, 0])),
        ([0.5, 1.5], torch.tensor([1, 0])),
        ([10, 20, "unknown"], torch.tensor([10, 2])),
        (["yes", "no"], [1, 0]),
        (["1", "2", "3+"], torch.tensor([1, 2])),
        (["smoker", "never"], torch.tensor([True, False])),
    ],
)
def test_numbers_that_may_be_values_or_positions_are_refused(listed, column):
    with pytest.raises(ValueError, match="not listed|a value or a position"):
        members(Groups({"x": listed}), {"x": column})


@pytest.mark.parametrize(
    ("options", "column", "message"),
    [
        ({"attributes": {"x": [0.5, 1.5]}}, torch.tensor([1.0]), "not listed"),
        ({"attributes": {"x": [(0, 5), (6, 9)]}}, [5.5], "not listed"),
        ({"attributes": {"x": [(0, 5), (4, 9)]}}, None, "use `rules`"),
        ({"rules": {"a": {"x": (0, 5)}}}, ["3", "old"], "same kind.*'old'"),
        ({"rules": {"a": {"x": "M"}}}, torch.tensor([0, 1]), "same kind"),
        ({"rules": {"a": {"x": ("2020-01-01", None)}}}, [2021], "same kind"),
        ({"rules": {"a": {"x": (5, 5)}}}, None, "lower end"),
        ({"rules": {"a": {"x": ["F", "M"]}}}, None, "a rule for each"),
        ({"rules": {"a": {"x": (1, 2)}, "b": {"x": (None, "2020-01-01")}}}, None, "all of dates"),
        ({"rules": {"a": {"x": "m"}}, "attributes": {"x": ["F", "M"]}}, None, "not among the values"),
        ({"rules": {"a": {}}}, None, "must be a dict like"),
    ],
)
def test_what_cannot_be_read_is_refused(options, column, message):
    with pytest.raises((ValueError, TypeError), match=message):
        members(Groups(**options), {"x": column})


def test_a_flag_is_read_alike_from_numbers_and_text():
    groups = Groups(flags=["x"], rules={"unset": {"x": False}, "unknown": {"x": None}})
    scores = [0.5, 1, 0.4999999999, 0, -1, math.nan]
    for column in (np.array(scores), torch.tensor(scores, dtype=torch.float64), list(map(str, scores))):
        assert members(groups, {"x": column}) == [[0, 1], [2, 3], [4, 5]]
    assert members(groups, {"x": ["Yes", False, None]}) == [[0], [1], [2]]
    for column in ([2], [-0.5], torch.tensor([255], dtype=torch.uint8), ["maybe"], [None, 1.5]):
        with pytest.raises(ValueError, match="as a flag must be"):
            members(groups, {"x": column})


def test_a_config_gives_the_same_groups_back():
    rules = {"new": {"day": (pd.Timestamp("2024-01-01"), None), "half": (np.float64(0), 1)}, "none": {"text": None}}
    groups = Groups({"whole": [(None, 10), (10, math.inf)], "text": ["a", "b"]}, rules=rules, min_rows=2)
    config = groups.to_config()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(SelectiveCallback, "callback")
    nested = {"groups": {"class_path": "lightning_selective.Groups", "init_args": config}}
    text = yaml.safe_dump(
        {"callback": {"class_path": "lightning_selective.SelectiveCallback", "init_args": nested}}, sort_keys=False
    )
    saved = parser.dump(parser.parse_string(text))  # as LightningCLI saves it
    for again in (
        Groups(**json.loads(json.dumps(config, allow_nan=False))),
        pickle.loads(pickle.dumps(groups)),
        Groups(**parser.parse_string(saved).callback.init_args.groups.init_args.as_dict()),
    ):
        assert again.names == groups.names and again.min_rows == 2
        assert members(again, FRAME) == members(groups, FRAME) and members(again, FRAME)[:2] == [[1, 3, 4], [0]]


def test_the_users_table_is_kept_but_never_pickled():
    table = {"sex": ["F", "M"], "name": ["Ada Private", "Bob Private"]}
    tables = read_tables(Groups({"sex": ["F", "M"]}), {"val": table})
    assert copy.deepcopy(tables)["val"][0].metadata == table
    torch.save(tables, saved := io.BytesIO())
    assert b"Private" not in saved.getvalue()
    (again,) = pickle.loads(pickle.dumps(tables))["val"]
    assert again.rows == 2 and again.metadata is None and again["sex"].equal(tables["val"][0]["sex"])


def test_overlap_and_members_of_random_rules_against_a_literal_test():
    rng, conditions = np.random.default_rng(0), [None, 1, 2, (None, 1), (1, 3), (2, None), (2.5, 4)]
    cells = [None, 0, 1, 1.5, 2, 2.2, 2.7, 3.5, 5]
    table = {"x": [x for x in cells for _ in cells], "y": cells * len(cells)}

    def meets(cell, condition):
        if not isinstance(condition, tuple):
            return cell == condition
        return cell is not None and (condition[0] or -9) <= cell < (condition[1] or 9)

    for _ in range(100):
        rules = [{key: conditions[rng.integers(7)] for key in ("x", "y", "xy")[rng.integers(3)]} for _ in range(2)]
        rows = [[row for row in range(81) if all(meets(table[key][row], rule[key]) for key in rule)] for rule in rules]
        groups = Groups(rules=dict(zip("ab", rules, strict=True)))
        assert members(groups, table) == rows and groups.overlaps == bool(set(rows[0]) & set(rows[1]))
