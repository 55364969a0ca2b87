"""Files as people have published them, and the audit's decisions."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from certify.test_triage import clinic

from lightning_selective import evaluate
from lightning_selective.cli import main
from lightning_selective.tables import formats


@pytest.fixture
def audit(capsys):
    def run(content, flags, code=0, **others):
        for name, text in {"rows": content, **others}.items():
            Path(name).write_text(text)
        assert main(["audit", "rows", *flags.split(), "--json"]) == code
        out, run.errors = capsys.readouterr()
        return run.errors if code == 2 else json.loads(out)

    return run


ORDER = "Edema,Mass,prob_Mass,prob_Edema\n1,0,0.1,0.9\n0,1,0.8,0.2\n1,0,0.3,0.7\n0,1,0.9,0.1\n"
TWO = "y,{},{}\n1,0.9,0.1\n0,0.2,0.8\n"
ONE_HOT = (
    "site,is_cat,is_dog,is_bird,p_cat,p_dog,p_bird\na,1,0,0,0.8,0.1,0.1\na,0,1,0,0.1,0.7,0.2\nb,0,0,1,0.2,0.2,0.6\n"
)
UNLABELLED = "y,predicted,sure\n1,1,0.9\n0,0,0.8\n-1,1,0.7\n-1,0,0.6\n1,1,0.9\n"
QUOTES = 'y\tp\ttext\n1\t0.9\t"Well, he began\n0\t0.2\tno quote\n1\t0.7\tnor here\n0\t0.1\tit ended"\n1\t0.8\tplain\n'
LONE = "y,p_0\n1,0.1\n0,0.8\n1,0.3\n0,0.9\n"

CONTRADICTIONS = [
    (ORDER, "--probabilities prob_Mass prob_Edema --labels Edema Mass", "same order"),
    (ONE_HOT, "--probabilities p_dog p_cat p_bird --target is_cat is_dog is_bird", "same order"),
    (TWO.format("p1", "p0"), "--probabilities p1 p0 --target y", "order p0 p1"),
    (TWO.format("scorePositive", "scoreNegative"), "--probabilities scorePositive scoreNegative --target y", "order"),
    (TWO.format("dogProb", "catProb"), "--probabilities dogProb catProb --target y --classes cat dog", "contradicts"),
    (TWO.format("probyes", "probno"), "--probabilities probyes probno --target y", "order probno probyes"),
    (TWO.format("TRUEP", "FALSEP"), "--probabilities TRUEP FALSEP --target y", "order FALSEP TRUEP"),
    (TWO.format("pox", "pax"), "--probabilities pox pax --target y --classes ax ox", "contradicts"),
    ("isbird,iscat,zcat,zbird\n1,0,-2,2\n", "--logits zcat zbird --target isbird iscat", "same order"),
    ("y,logitcow,logitcat\ncat,-2,2\n", "--logits logitcow logitcat --target y", "--classes"),
    ("y,logitcow,logitcat\ncat,-2,2\n", "--logits logitcow logitcat --target y --classes cat cow", "contradicts"),
    (LONE.replace("p_0", "probno"), "--probabilities probno --target y", "--classes 1 0"),
    (LONE, "--probabilities p_0 --target y", "--classes 1 0"),
    (LONE, "--probabilities p_0 --target y --classes 0 1 2", "are for 2 classes"),
    (LONE, "--probabilities p_0 --target y --classes a A", "different labels"),
    (LONE, "--probabilities p_0 --target y --skip-unlabelled 0 1", "Every row"),
    ("y,p,site\n1,0.9,\n0,0.2,\n", "--probabilities p --target y --attribute site", "'site' is blank in every row"),
    (QUOTES, "--probabilities p --target y", "--no-quotes"),
    ('y,z\nyes,"[1, 2, 3]"\nno,"[3, 2, 1]"\n', "--logits z --target y", "--classes"),
    (
        ONE_HOT.replace("a,0,1,0", "a,1,1,0"),
        "--probabilities p_cat p_dog p_bird --target is_cat is_dog is_bird",
        "line 3",
    ),
]


@pytest.mark.parametrize(("content", "flags", "message"), CONTRADICTIONS)
def test_what_would_be_misread_is_refused_with_a_way_on(audit, content, flags, message):
    assert message in audit(content, flags, code=2)


ALL_RIGHT = [
    (ORDER, "--probabilities prob_Edema prob_Mass --labels Edema Mass", 4),
    (LONE, "--probabilities p_0 --target y --classes 1 0", 4),
    ("y,logitcat,logitbird\ncat,2,-2\nbird,-2,2\n", "--logits logitcat logitbird --target y", 2),
    ("y,probyes,probno\nyes,0.9,0.1\nno,0.2,0.8\n", "--probabilities probyes probno --target y", 2),
    (TWO.format("diagnosisyes", "diagnosisno"), "--probabilities diagnosisno diagnosisyes --target y", 2),
    ("isbird,iscat,zcat,zbird\n1,0,-2,2\n0,0,2,2\n", "--logits zbird zcat --target isbird iscat --skip-unlabelled", 1),
    ("y,logit_0\n1,2\n0,-2\n", "--logits logit_0 --target y", 2),
    (ONE_HOT, "--probabilities p_cat p_dog p_bird --target is_cat is_dog is_bird --group site --cross-with-label", 3),
    ('t,s\n"[1, 0, 1]","[0.9, 0.2, 0.7]"\n"[0, 1, 0]","[0.1, 0.8, 0.3]"\n', "--probabilities s --labels t", 2),
    ('t,s\n"[0, 0, 1]","[0.1, 0.2, 0.7]"\n"[0, 1, 0]","[0.1, 0.8, 0.1]"\n', "--probabilities s --target t", 2),
    ("# p,y,site\n0.800,1.000,0.000\n0.300,0.000,1.000\n", "--probabilities p --target y --group site", 2),
    (UNLABELLED, "--prediction predicted --confidence sure --target y --skip-unlabelled", 3),
    ("y,p\n1,0.9\n,0.9\n9,0.2\n0,0.1\n", "--probabilities p --target y --skip-unlabelled 9", 2),
    ("y,p\n1,0.9\n-1.0,0.2\n0,0.1\n", "--probabilities p --labels y --skip-unlabelled", 2),
    (QUOTES, "--probabilities p --target y --no-quotes", 5),
    ("ok,sure\ntensor(True),0.9\nYes,0.2\n?,0.1\n", "--correct ok --confidence sure --skip-unlabelled", 2),
]


@pytest.mark.parametrize(("content", "flags", "rows"), ALL_RIGHT)
def test_forms_of_the_truth(audit, content, flags, rows):
    report = audit(content, flags)
    assert report["accuracy"][0] == 1 and sum(report["group_count"]) == rows


def test_what_is_suspect_is_said_on_standard_error(audit):
    audit(UNLABELLED, "--prediction predicted --confidence sure --target y --skip-unlabelled")
    assert "2 row(s) with no label are left out" in audit.errors
    audit(LONE.replace("p_0", "p"), "--probabilities p --target y")
    assert "far below chance" in audit.errors


def test_two_files(audit):
    scores, truth = (
        "image,p\nc.png,0.7\na.png,0.9\nb.png,0.2\n",
        "image,y,site\na.png,1,north\nb.png,0,north\nc.png,1,south\n",
    )
    flags = "--probabilities p --target y --group site --truth truth --on image"
    report = audit(scores, flags, truth=truth)
    assert report["accuracy"][0] == 1 and report["group_count"] == [2, 1]
    assert "truth, line 5, column 'image': 'a.png' repeats" in audit(scores, flags, 2, truth=truth + "a.png,0,north\n")
    assert "rows, line 5, column 'image': 'd' is a key that the other" in audit(
        scores + "d,0.1\ne,0.1\n", flags, 2, truth=truth
    )
    assert "truth, line 4, column 'y'" in audit(scores, flags, 2, truth=truth.replace("c.png,1", "c.png,7"))
    report = audit(scores + "d,0.1\n", f"{flags} --skip-unmatched", truth=truth + "z,1,west\n")
    assert report["group_count"] == [2, 1] and "2 row(s) with no match" in audit.errors
    same_names = audit(scores.replace(",p", ",y"), "--probabilities y --labels y --truth truth --on image", truth=truth)
    assert same_names["accuracy"][0] == 1


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_pipe_and_a_file_named_last(capsys):
    for content, code, text in ((ORDER, 0, '"accuracy": [1.0'), ("Mass,prob_Mass\n1,x\n", 2, "pipe2, line 2")):
        os.mkfifo(pipe := Path(f"pipe{code}"))
        threading.Thread(target=pipe.write_text, args=(content,), daemon=True).start()
        assert main(["audit", "--json", "--probabilities", "prob_Mass", "--target", "Mass", str(pipe)]) == code
        assert text in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "flags",
    [
        "--missed 0.1",
        "--certify 0.8 --review 0.1",
        "--certify 1",
        "--delta 0",
        "--coverage 0",
        "--class-accuracy 1 --certify 0.8",
        "--class-accuracy 0.5",
        "--min-rows 0",
        "--decision-threshold 2",
        "--confidence c --missed 0.1 --review 0.1",
        "--score s --decision-threshold 1",
        "--labels a",
    ],
)
def test_a_wrong_option_is_named_before_the_file_is_read(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["audit", "absent", "--logits", "z", "--target", "y", *flags.split()])
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_values_with_slashes_stay_apart(audit):
    report = audit("z,y,a,b\n2,1,x/y,z\n2,0,x,y/z\n", "--logits z --target y --group a b")
    assert report["group_names"] == ["'x'/'y/z'", "'x/y'/'z'"] and report["group_count_correct"] == [0, 1]


def test_each_limit_quotes_itself(audit, monkeypatch, capsys):
    monkeypatch.setattr(formats, "MAX_ARRAY_BYTES", 100)
    np.savez("rows.npz", p=np.zeros(50), y=np.zeros(50))
    assert main(["audit", "rows.npz", "--logits", "p", "--target", "y"]) == 2
    assert "limit of 100 bytes of arrays" in capsys.readouterr().err
    many = "p,y,g\n" + "".join(f"2,1,{number}\n" for number in range(10_001))
    assert "the limit is 2,000" in audit(many, "--logits p --target y --attribute g", 2)
    monkeypatch.setattr(formats, "MAX_ROWS", 3)
    assert "limit of 3 rows" in audit(LONE, "--logits p_0 --target y", 2)


def test_triage_a_budget_and_the_search_agree_with_python(audit):
    z, y, table = clinic()
    z = np.where(table.old & (y == 1), z - 2, z)
    content, flags = table.assign(z=z, y=y).to_csv(index=False), "--logits z --target y --group sex"
    report = evaluate(z, y, table.sex, table=table)
    (rule,) = audit(content, f"{flags} --missed 0.2 --review 0.4")["triage"]
    assert rule["low"] == pytest.approx(report.triage(missed=0.2, review=0.4).low)
    assert audit(content, f"{flags} --review 0.3")["certificate"]["accuracy"] == report.certify(review=0.3).accuracy
    (search,) = audit(content, "--logits z --target y --find")["found"]
    assert search["text"][1:-1] == list(map(str, report.find_groups())) != []


def test_strict_fails_a_reservation_and_a_page_never_outlives_its_run(audit):
    few = "p,y\n" + "0.1,0\n" * 95 + "0.8,1\n" * 5
    flags = "--probabilities p --target y --max-gap 0.5 --coverage 1 --html page.html"
    assert audit(few, flags)["outcome"] == "passed with reservations" and "class 1 (5 rows)" in audit.errors
    assert audit(few, f"{flags} --strict", 3)["outcome"] == "failed"
    page = Path("page.html").read_text()
    audit("p,y\nx,1\n", flags, 2)
    assert "No result" in Path("page.html").read_text() and Path("page.html.old").read_text() == page
    audit(few, flags)
    with pytest.raises(SystemExit):
        main(["audit", "rows", "--html", "page.html", "--max-gap", "5"])
    assert "No result" in Path("page.html").read_text()
    audit(few, "--probabilities p --target y --html rows", 2)
    assert Path("rows").read_text() == few


def test_a_row_keeps_its_line_across_blocks_and_skipped_rows(audit, monkeypatch):
    monkeypatch.setattr(formats, "_BLOCK_ROWS", 2)
    start = 'p,y,note\n0.9,1,"two\nlines"\n\n0.1,?,\n0.2,0,\n'
    flags = "--probabilities p --target y --skip-unlabelled"
    assert sum(audit(start + "0.8,1,\n", flags)["group_count"]) == 3
    assert "line 7, column 'y': '7'" in audit(start + "0.8,7,\n", flags, 2)
    assert "line 7, column 'p'" in audit(start + '"0,8",1,\n', flags, 2)
    lists = 'p,y\n"[1, 2]",1\n"[2, 1]",0\n"[1, 2, 3]",1\n'
    assert "line 4, column 'p'" in audit(lists, "--logits p --target y", 2)


def test_the_search_passes_over_embeddings_and_images():
    z, y, table = clinic()
    table = pd.DataFrame({"z": z, "y": y, "sex": table.sex, "embedding": [[0.5, 1.5]] * len(y), "image": b"\xff\xd8"})
    table.to_parquet("rows")
    assert main(["audit", "rows", "--logits", "z", "--target", "y", "--find"]) == 0
