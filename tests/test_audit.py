import gzip
import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from toys import assert_close, data

from lightning_selective.cli import main
from lightning_selective.functional import SelectiveCurves, selective_curves

X, Y, G = data(120)
LOGITS = X[:, :2].double().round(decimals=7)
NAMES = ["NA", "None", "São Paulo", "x, y"]
FRAME = pd.DataFrame({"z0": LOGITS[:, 0], "z1": LOGITS[:, 1], "y": Y, "site": [NAMES[g] for g in G]})
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
COLUMNS = ["--logits", "z0", "z1", "--target", "y", "--group", "site"]


@pytest.fixture
def audit(capsys):
    def run(content, *arguments, code=0):
        Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
        assert main(["audit", "file", *(arguments or COLUMNS), "--json"]) == code
        out, error = capsys.readouterr()
        return error if code == 2 else json.loads(out, parse_constant=pytest.fail)

    return run


def assert_reports(report, groups=G, size=4, **options):
    for field, expected in selective_curves(LOGITS, Y, groups, size, **options)._asdict().items():
        assert_close(_numbers(report[field]), expected, 1e-5)


def _numbers(value):
    return list(map(_numbers, value)) if isinstance(value, list) else math.nan if value is None else value


SAVED_AS = {
    "clean": lambda: CLEAN,
    "semicolons and decimal commas": lambda: FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda: FRAME.to_csv(index=False, decimal=","),
    "tabs in UTF-16": lambda: FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "byte-order mark": lambda: CLEAN.encode("utf-8-sig"),
    "Windows": lambda: CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "title and empty rows": lambda: "Results, final\n\n" + CLEAN.replace("\n", "\n,,,\n\n  \n", 3),
    "spaces and case": lambda: FRAME.rename(columns=str.upper).to_csv(index=False, sep=";").replace(";", " ; "),
    "space after commas": lambda: CLEAN.replace("x, y", "@").replace(",", ", ").replace("@", "x, y"),
    "trailing delimiter": lambda: CLEAN.replace("\n", ",\n"),
    "index and multi-line text": lambda: FRAME.assign(note='two\n"lines"', y=Y.double()).to_csv(),
    "unnamed last column": lambda: FRAME.assign(**{"": 1}).to_csv(index=False),
    "other spellings": lambda: CLEAN.replace("São ", "Sa\u0303o\u00a0", 2),
    "gzip": lambda: gzip.compress(CLEAN.encode()),
    "JSON Lines": lambda: FRAME.to_json(orient="records", lines=True) + "\n",
    "JSON Lines of mixed types": lambda: (
        FRAME.astype({"y": object}).replace({"y": {1: "1"}}).to_json(orient="records", lines=True)
    ),
    "Parquet": lambda: FRAME.astype({"site": "category"}).to_parquet(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(audit, form):
    report = audit(SAVED_AS[form]())
    assert report["group_names"] == NAMES and set(SelectiveCurves._fields) < set(report)
    assert_reports(report)


def test_other_kinds_of_columns(audit):
    text = pd.Series(["owl", "cat"])
    frame = FRAME.assign(
        p=LOGITS.softmax(1)[:, 1],
        both=LOGITS.tolist(),
        animal=text[Y.numpy()].to_numpy(),
        guess=text[LOGITS.argmax(1).numpy()].to_numpy(),
        sure=(LOGITS[:, 0] - LOGITS[:, 1]).abs() / 2,
        logit_owl=LOGITS[:, 0],
        logit_cat=LOGITS[:, 1],
        truth=Y.bool(),
    )
    for columns in (
        ["--probabilities", "p", "--target", "truth"],
        ["--logits", "both", "--target", "animal", "--classes", "owl", "cat"],
        ["--logits", "logit_owl", "logit_cat", "--target", "animal"],
        ["--prediction", "guess", "--confidence", "sure", "--target", "animal", "--classes", "owl", "cat"],
    ):
        for content in (frame.to_parquet(), frame.to_json(orient="records", lines=True, double_precision=15)):
            assert_reports(audit(content, *columns, "--group", "site"))
    assert "--classes" in audit(
        frame.to_parquet(), "--logits", "z0", "z1", "--target", "animal", "--group", "site", code=2
    )
    assert "Code both alike" in audit(
        frame.to_parquet(), "--prediction", "guess", "--confidence", "sure", *COLUMNS[3:], code=2
    )


def test_intersections_crossing_and_weights(audit):
    content = FRAME.assign(a=G // 2 * 8 + 2, b=G % 2).to_csv()
    both = audit(
        content, *COLUMNS[:-1], "a", "b", "--group-weights", "a=10/b=1=4", "a=2/b=0=1", "a=2/b=1=2", "a=10/b=0=3"
    )
    assert both["group_names"] == ["a=2/b=0", "a=2/b=1", "a=10/b=0", "a=10/b=1"]
    assert_reports(both, group_weights=[1, 2, 3, 4])
    assert_reports(audit(content, *COLUMNS[:-1], "b", "--cross-with-label"), 2 * Y + G % 2)
    assert "each of the 4 groups" in audit(content, *COLUMNS, "--group-weights", "1", "2", code=2)


def with_line(number, line):
    lines = CLEAN.splitlines()
    lines[number - 1] = line
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(5, "0.1,abc,1,NA"), "line 5, column 'z1': 'abc' is not a number"),
        ("title\n\n" + with_line(5, "0.1,nan,1,NA"), "line 7, column 'z1': 'nan' is not a number"),
        (with_line(9, "0.1,0.2,1,"), "line 9, column 'site': an empty cell is a missing value"),
        (with_line(9, "0.1,0.2,2,NA"), "line 9, column 'y': '2' is not a class from 0 to 1"),
        (with_line(9, "0.1,0.2,1"), "line 9: the row has 3 cell(s)"),
        (with_line(9, "0,1,0,2,1,NA"), "line 9: the row has 6 cell(s)"),
        (with_line(9, '"0,1",0.2,1,NA'), "line 9, column 'z0': '0,1' is not a number with the decimal mark '.'"),
        ('z0,z1,y,site\n1,2,0,a\n1,2,0,"b\n1,2,0,c\n', "line 3: a quote is opened and never closed"),
        ("z0,z1,y,site,note\n1,2,0,a,\n1,2,1,0,a,\n", "line 3: the row has 6 cell(s)"),
        ("z0;z1;y;site\n1,234;2;0;a\n", "thousands separator"),
        ("z0,z1,y,site,y\n1,2,0,a,1\n", "two different columns called 'y'"),
        ("z0,z1,label,site\n1,2,0,a\n", "no column 'y'. Its columns are 'z0', 'z1', 'label', 'site'"),
        ('{"z0":1,"z1":2,"y":0,"site":"a"}\n\n{"z0":1,"z1":2,"y":0}\n', "line 3, column 'site'"),
        ('{"z0":1,"z1":2,"y":0,"site":"a"}\n{"z0":\n', "line 2: not a JSON object"),
        (FRAME.assign(site=[1.0, 2.0, math.nan] * 40).to_parquet(), "row 3, column 'site'"),
        (FRAME.to_parquet()[:200], "cannot be read"),
        (b"PK\x03\x04", "spreadsheet"),
        ("z0,z1,y,site\n", "no rows"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "binary",
)
def test_bad_files_get_one_line(audit, content, message):
    error = audit(content, code=2)
    assert message in error and error.count("\n") == 1


def test_release_checks(audit):
    worst = selective_curves(LOGITS, Y, G, 4).worst_group
    sure = X[:, 2].double() + (worst == G) * torch.where(LOGITS.argmax(1) == Y, -1, 9)
    content, curves = (
        FRAME.assign(sure=sure).to_csv(),
        selective_curves(LOGITS, Y, G, 4, coverages=[0.777], confidence=sure),
    )
    lowest, gap = float(curves.min_group_accuracy), -float(curves.agnostic_gap[curves.worst_group])
    at = [*COLUMNS, "--coverage", "0.777", "--confidence", "sure"]
    assert gap > 0.01
    assert not audit(content, *at, "--min-worst-accuracy", str(lowest - 0.001), "--max-gap", str(gap + 0.001))[
        "missed_limits"
    ]
    assert (
        len(
            audit(content, *at, "--min-worst-accuracy", str(lowest + 0.001), "--max-gap", str(gap - 0.001), code=3)[
                "missed_limits"
            ]
        )
        == 2
    )
    assert audit(CLEAN, *COLUMNS, "--certify", "0.3")["certificate"]["certified"]
    assert not audit(CLEAN, *COLUMNS, "--certify", "0.99", code=3)["certificate"]["certified"]


def test_text_output_and_the_input_is_never_overwritten(capsys):
    Path("file").write_text(CLEAN.replace("None", "\x1b[31m"), encoding="utf-8")
    assert main(["audit", "file", *COLUMNS]) == 0
    out = capsys.readouterr().out
    assert "120 rows in 4 group(s)" in out and "group-agnostic" in out and "\x1b" not in out
    assert main(["audit", "file", *COLUMNS, "--html", "file"]) == main(["audit", "absent", *COLUMNS]) == 2
    assert Path("file").read_text(encoding="utf-8").startswith("z0,z1")


def test_two_codings_of_the_labels_are_never_mixed(audit):
    rest = ["--target", "y", "--group", "g"]
    assert "--classes" in audit(
        "p_1,p_2,p_3,y,g\n1,0,0,1,a\n0,1,0,2,a\n", "--probabilities", "p_1", "p_2", "p_3", *rest, code=2
    )
    assert "Code both alike" in audit(
        "d,c,y,g\n0,1,-1,a\n1,1,1,a\n", "--prediction", "d", "--confidence", "c", *rest, code=2
    )


def test_a_certified_threshold_is_also_given_as_a_probability(audit):
    x, y, g = data(4000)
    frame = pd.DataFrame({"p": (x[:, 1] - x[:, 0]).double().sigmoid(), "y": y, "g": g})
    certificate = audit(frame.to_csv(), "--probabilities", "p", "--target", "y", "--group", "g", "--certify", "0.8")[
        "certificate"
    ]
    chance = float(certificate["message"].partition("top probability above ")[2].split()[0])
    assert not certificate["own_confidence"]
    assert_close(((frame["p"] - 0.5).abs() + 0.5 > chance).mean(), certificate["coverage"], 0.0005)
