import csv
import gzip
import io
import json
import math
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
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


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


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
        (b"PK\x03\x04", "cannot be read"),
        (zipped("xl/workbook.xml"), "spreadsheet"),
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
    assert "Rows: 120. Groups: 4." in out and "group-agnostic" in out and "\x1b" not in out
    assert main(["audit", "file", *COLUMNS, "--html", "file"]) == main(["audit", "absent", *COLUMNS]) == 2
    assert Path("file").read_text(encoding="utf-8").startswith("z0,z1")


def test_two_codings_of_the_labels_are_never_mixed(audit):
    rest = ["--target", "y", "--group", "g"]
    assert "--classes" in audit(
        "p_1,p_2,p_3,y,g\n1,0,0,1,a\n0,1,0,2,a\n", "--probabilities", "p_1", "p_2", "p_3", *rest, code=2
    )
    assert "Code both alike" in audit(
        "d,c,y,g\n0,1,2,a\n1,1,1,a\n", "--prediction", "d", "--confidence", "c", *rest, code=2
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


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def savetxt(**options):
    np.savetxt(buffer := io.BytesIO(), np.column_stack([LOGITS, Y, G]), **options)
    return buffer.getvalue()


NUMBERED = FRAME.assign(site=G)
MODEL_PEOPLE = {
    "lists": lambda: NUMBERED.assign(z=LOGITS.tolist()).to_csv(),
    "printed arrays": lambda: NUMBERED.assign(z=[str(row) for row in LOGITS.numpy()]).to_csv(),
    "printed tensors": lambda: NUMBERED.assign(
        z=[f"tensor({row}, device='cuda:0', grad_fn=<AddBackward0>)" for row in LOGITS.tolist()], y=list(map(repr, Y))
    ).to_csv(),
    "NumPy scalars": lambda: NUMBERED.assign(z=[f"np.float64({b - a})" for a, b in LOGITS.tolist()]).to_csv(),
    "a JSON array": lambda: NUMBERED.assign(z=LOGITS.tolist()).to_json(orient="records", indent=2),
    "npz": lambda: npz(z=LOGITS.numpy(), y=Y.numpy(), site=G.numpy().astype(str)),
    "savetxt": lambda: savetxt(header="z0 z1 y site"),
    "savetxt with commas": lambda: savetxt(header="z0,z1,y,site", delimiter=",", comments=""),
    "R": lambda: NUMBERED.rename(index=str).to_csv(sep="\t", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
}


@pytest.mark.parametrize("form", MODEL_PEOPLE)
def test_files_as_model_people_save_them(audit, form):
    logits = ["z0", "z1"] if form.startswith(("savetxt", "R")) else ["z"]
    report = audit(MODEL_PEOPLE[form](), "--logits", *logits, *COLUMNS[3:])
    assert report["group_names"] == list("0123")
    assert_reports(report)


def test_a_named_encoding_and_no_unpickling(audit):
    japanese = CLEAN.replace("São Paulo", "東京").encode("shift_jis")
    assert "東京" in audit(japanese, *COLUMNS, "--encoding", "shift_jis")["group_names"]
    assert "unknown encoding" in audit(CLEAN, *COLUMNS, "--encoding", "klingon", code=2)
    objects = npz(z0=LOGITS[:, 0], z1=LOGITS[:, 1], y=Y, site=FRAME["site"].to_numpy(object))
    assert "allow_pickle=False" in audit(objects, code=2)
    assert "pickle. Save it as" in audit(pickle.dumps(FRAME), code=2)


def test_columns_that_cannot_be_what_the_flags_say(audit, capsys):
    rest = ["--target", "y", "--group", "g"]
    animals = ["g,y,cat,dog,bird\na,cat,.8,.1,.1\na,dog,.1,.7,.2\nb,bird,.1,.3,.6\n", "--probabilities", "cat", "dog"]
    assert audit(*animals, "bird", *rest)["accuracy"][0] == 1
    assert "contradicts" in audit(*animals, "bird", *rest, "--classes", "bird", "cat", "dog", code=2)

    deciles = "g,y,s\na,0,1\na,1,9\nb,1,7\nb,0,2\n"
    assert "--score and --decision-threshold" in audit(deciles, "--probabilities", "s", *rest, code=2)
    assert audit(deciles, "--score", "s", "--decision-threshold", "4.5", *rest)["accuracy"][0] == 1
    main(["audit", "file", "--logits", "s", *rest])
    assert "class 0 is never predicted" in capsys.readouterr().err

    assert audit("g,y,p\na,1,1.00001\nb,0,0.2\n", "--probabilities", "p", *rest)["accuracy"][0] == 1
    assert "use --probabilities" in audit(
        FRAME.assign(p=X[:, 0].sigmoid(), g=G).to_csv(), "--logits", "p", *rest, code=2
    )


def test_ties_and_blank_groups(audit):
    flags = ["--probabilities", "p", "--target", "y", "--group", "g", "--coverage", "0.5"]
    mirrored = audit("g,y,p\na,1,0.9\na,1,0.9\nb,1,0.1\nb,1,0.1\n", *flags)
    assert (mirrored["coverage"][100], mirrored["accuracy"][100]) == (1, 0.5)
    hard = audit("g,y,p\na,1,1\na,0,0\nb,1,0\nb,0,0\n", *flags, "--max-gap", "0", code=3)
    assert "could not be checked" in hard["missed_limits"][0]
    blank = "g,y,p\na,1,0.9\n,0,0.2\nb,0,0.3\n"
    assert "--skip-blank-groups" in audit(blank, *flags, code=2)
    skipped = audit(blank, *flags, "--skip-blank-groups")
    assert skipped["group_count"] == [1, 1] and "1 row(s) skipped" in skipped["reading"]


@pytest.mark.parametrize(("filler", "message"), [(b"1", "bytes in a line"), (b"1,2,0,a\n", "25,000,000 rows")])
def test_a_small_gzip_that_unpacks_past_a_limit_is_refused_unread(audit, filler, message):
    block = gzip.compress(filler * (2**24 // len(filler)))
    tracemalloc.start()
    try:
        assert message in audit(gzip.compress(b"z0,z1,y,site\n") + block * 36, code=2)
        assert tracemalloc.get_traced_memory()[1] < 200e6  # of 600 MB
    finally:
        tracemalloc.stop()


def test_two_thousand_classes_named_by_their_columns(audit):
    names = [f"kind{number}" for number in range(2000)]
    frame = pd.DataFrame(np.eye(2000, dtype=int)[::10], columns=[f"logit_{name}" for name in names])
    report = audit(frame.assign(y=names[::10], site="a").to_csv(), "--logits", *frame, *COLUMNS[3:])
    assert report["accuracy"][0] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["ñ", "½", "°C", "Ã", "€5"])
def test_a_file_of_one_row_keeps_its_letters(audit, encoding, name):
    for padding in ("", "0"):  # an even number of bytes could be UTF-16
        assert audit(f"z0,z1,y,site\n1,2{padding},1,{name}\n".encode(encoding))["group_names"] == [name]


@pytest.mark.parametrize("other", ["NONE", "None.", "\uff2eone", "No ne", "None\u200b", "None+"])
def test_a_group_that_is_typed_in_two_ways_is_pointed_out(other, capsys):
    Path("file").write_text(FRAME.replace({"site": {"NA": other}}).to_csv(index=False), "utf-8")
    assert main(["audit", "file", *COLUMNS]) == 0
    assert ("counted as different values" in capsys.readouterr().err) == (other != "None+")
