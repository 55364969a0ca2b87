"""CheXpert-device: pleural effusion or not, against the presence of a support device.

python -m recipes.chexpert --data DIR --method dro
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from lightning_selective.tables import DataError, Table
from recipes.common.locate import find, levels, places_in
from recipes.common.main import main
from recipes.common.recipe import Examples, Method, Option, Recipe, seeded_split

FINDINGS = ["Pleural Effusion", "Support Devices"]


def image_names(rows: Table) -> list[str]:
    """``patientN/studyM/view.jpg``, since what comes before it differs between releases."""
    paths = [path.replace("\\", "/") for path in rows.text("Path").tolist()]
    matches = [re.search(r"patient\d+/study\d+/[^/]+$", path) for path in paths]
    rows.require(np.array(list(map(bool, matches))), "Path", "does not end in patientN/studyM/<image>")
    return [match[0] for match in matches if match]


def subsample(names: list[str], label: np.ndarray, device: np.ndarray, split: np.ndarray, seed: int) -> np.ndarray:
    """Mark training rows as unused (−1) until, within each label, the device agrees with it nine times to one."""
    random, split = np.random.default_rng(seed), split.copy()
    for value in (0, 1):
        majority, minority = (
            np.flatnonzero((split == 0) & (label == value) & (device == d)) for d in (value, 1 - value)
        )
        size = min(len(minority), len(majority) // 9)
        for rows, keep in ((majority, 9 * size), (minority, size)):
            by_name = np.array(sorted(rows, key=names.__getitem__), dtype=np.int64)  # not in the table's order
            split[random.permutation(by_name)[keep:]] = -1
    return split


def read(root: Path, config: Any) -> Examples:
    root = root.parent if root.is_file() else root
    tables = [Table(find(root, name, columns=FINDINGS), ["Path", *FINDINGS]) for name in ("train.csv", "valid.csv")]
    parts = [table.read(["Path", *FINDINGS]) for table in tables]
    per_table = [image_names(rows) for rows in parts]
    names, boundary = per_table[0] + per_table[1], len(per_table[0])
    # Uncertain (−1) counts as present, and not mentioned (blank) as absent.
    label, device = (
        np.concatenate([abs(rows.choices(name, [-1, 0, 1], blank=0)) for rows in parts]) for name in FINDINGS
    )
    if config.split_file:
        listed = Table(Path(config.split_file), ["Path", "split"]).read(["Path", "split"])
        paths, known = image_names(listed), set(names)
        listed.require(np.array([path in known for path in paths]), "Path", "is in neither train.csv nor valid.csv")
        split_of = dict(zip(paths, listed.choices("split", [0, 1, 2]), strict=True))
        split = np.array([split_of.get(name, -1) for name in names])
    else:
        split = seeded_split([name.split("/")[0] for name in names], (0.8, 0.1, 0.1), config.split_seed)
    split = subsample(names, label, device, split, config.split_seed)
    used = np.flatnonzero(split >= 0)
    kept = [names[row] for row in used]

    def places(rows: list[int]) -> list[str]:
        return [
            places_in(tables[row >= boundary])([row - boundary * (row >= boundary)])[0] for row in used[rows].tolist()
        ]

    def locate_images() -> list[Path]:
        homes = {entry.name: entry.parent for entries in levels(root) for entry in entries}
        return [homes.get(name.split("/")[0], tables[0].path.parent / "train") / name for name in kept]

    examples = Examples(kept, label[used], device[used], split[used], locate_images, places)
    examples.study = [name.rpartition("/")[0] for name in kept]
    group_of: dict[str, int] = {}
    for row, (study, group) in enumerate(zip(examples.study, examples.group.tolist(), strict=True)):
        if examples.split[row] and group_of.setdefault(study, group) != group:
            raise DataError(f"{places([row])[0]}: the findings differ from those of another image of {study}.")
    return examples


RECIPE = Recipe(
    name="chexpert",
    read=read,
    labels=("no effusion", "effusion"),
    attributes=("no device", "device"),
    where="CheXpert is available after registering at https://stanfordmlgroup.github.io/competitions/chexpert/, for "
    "personal, non-commercial research; no part may be passed on.",
    kind="image",
    model="densenet121.tv_in1k",
    batch_size=16,
    epochs=3,
    erm=Method(lr=1e-3, weight_decay=0.0),
    dro=Method(lr=1e-4, weight_decay=0.1),
    weight_by_training_shares=True,
    published={"train": [51687, 5743, 5467, 49203]},
    options={
        "split_file": Option(
            None, str | None, "The paper's chexpert_paths.csv. Without it, patients are split 80/10/10."
        ),
        "split_seed": Option(0, int, "Of the split and the 9:1 subsample."),
    },
)

if __name__ == "__main__":
    main(RECIPE)
