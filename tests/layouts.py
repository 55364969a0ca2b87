"""Invented rows in the layouts of the real data sets."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
from PIL import Image

NLI_LABELS = ["contradiction", "entailment", "neutral"]
WORDS = ["no", "never", "cat", "dog", "runs", "sits", "rude", "kind"]


def image(path, shade, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (40, 48), shade % 256).convert(mode).save(path)


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)


def balanced(rows):
    """(number, label, attribute, split), with every group in every split equally often."""
    return [(row + 1, row % 2, row // 2 % 2, row // 4 % 3) for row in range(rows)]


def waterbirds(root):
    folder, table = (
        root / "cub/data/waterbird_complete95_forest2water2",
        [["img_id", "img_filename", "y", "split", "place"]],
    )
    for number, y, place, split in balanced(48):
        image(folder / f"00{y}.Bird/{number}.jpg", 150 * y + number)
        table.append([number, f"00{y}.Bird/{number}.jpg", y, split, place])
    write(folder / "metadata.csv", table)
    return root


def celeba(root, kaggle=False):
    rows = [(f"{n:06d}.jpg", 2 * y - 1, 2 * male - 1, split) for n, y, male, split in balanced(48)]
    for name, y, _, _ in rows:
        image(root / "celeba/img_align_celeba" / ("img_align_celeba" if kaggle else "") / name, 100 + 90 * y)
    if kaggle:
        write(
            root / "celeba/list_attr_celeba.csv",
            [["image_id", "Bald", "Blond_Hair", "Male"], *([n, 1, y, m] for n, y, m, _ in rows)],
        )
        write(
            root / "celeba/list_eval_partition.csv", [["image_id", "partition"], *([n, s] for n, _, _, s in rows[::-1])]
        )
    else:
        lines = ["48", "Bald Blond_Hair Male ", *(f"{n}  1 {y:2} {m:2}" for n, y, m, _ in rows)]
        (root / "celeba/list_attr_celeba.txt").write_bytes("\r\n".join([*lines, ""]).encode())
        (root / "celeba/list_eval_partition.txt").write_text("".join(f"{n} {s}\n" for n, _, _, s in rows))
    return root


def chexpert(root, folder="CheXpert-v1.0-small"):
    rng = random.Random(0)
    for part, patients in (("train", range(110)), ("valid", range(110, 120))):
        table = [["Path", "Sex", "Pleural Effusion", "Support Devices"]]
        for patient in patients:
            findings = [
                rng.choice(["1.0", "-1.0"] if present else ["0.0", ""]) for present in (patient % 2, patient // 2 % 2)
            ]
            for view in range(1 + patient % 3):
                name = f"{part}/patient{patient:05d}/study1/view{view}_frontal.jpg"
                image(root / folder / name, rng.randrange(256), "L")
                table.append([f"CheXpert-v1.0-small/{name}", "Unknown", *findings])
        write(root / folder / f"{part}.csv", table)
    return root


def civilcomments(root, with_split=True):
    table = [["", "comment_text", "split", "article_id", "toxicity", "christian", "muslim"]]
    for number, y, mention, split in balanced(120):
        text = "" if number == 1 else f'"{WORDS[6 + y]}",\n{WORDS[number % 6]}'
        table.append([number, text, ["train", "val", "test"][split], number // 5, 0.5 * y, 0.5 + 0.1 * mention, 0.0])
    table.append([0, "unannotated", "train", 0, 0.9, "", ""])
    kaggle = [
        [cell if cell != "toxicity" else "target" for column, cell in enumerate(row) if column != 2] for row in table
    ]
    write(
        root / ("civilcomments_v1.0/all_data_with_identities.csv" if with_split else "train.csv"),
        table if with_split else kaggle,
    )
    return root


def multinli(root, form="jsonl"):
    hypotheses = ["No, it runs", "n/a", '"cat NEVER sits', "no-one isn't not kind"]
    for part, size in (("train", 96), ("dev_matched", 12), ("dev_mismatched", 12)):
        rows = [
            {
                "gold_label": NLI_LABELS[n % 3],
                "sentence1": f'"{WORDS[n % 8]} {part} {n}',
                "sentence2": hypotheses[n % 4],
            }
            for n in range(size)
        ]
        unlabelled = [{**rows[0], "gold_label": "-"}, *rows]
        path = root / {"jsonl": f"multinli_1.0/multinli_1.0_{part}.jsonl", "tsv": f"glue_data/MNLI/{part}.tsv"}.get(
            form, f"data/{part.replace('dev', 'validation')}-00000-of-00001.parquet"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if form == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in unlabelled))
        elif form == "tsv":
            path.write_text(
                "".join("\t".join(row) + "\n" for row in [rows[0], *map(dict.values, unlabelled)]), "utf-8-sig"
            )
        else:
            label = [["entailment", "neutral", "contradiction"].index(row["gold_label"]) for row in rows]
            frame = pd.DataFrame(rows).rename(columns={"sentence1": "premise", "sentence2": "hypothesis"})
            frame.drop(columns="gold_label").assign(label=label).to_parquet(path)
    return root


def tiny_bert(folder):
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        vocab_size=13, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(folder)
    Path(folder, "vocab.txt").write_text("\n".join(vocabulary))
    return folder
