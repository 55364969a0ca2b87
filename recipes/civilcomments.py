"""CivilComments: toxic or not, against the mention of an identity.

python -m recipes.civilcomments --data DIR --method dro
"""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_selective.tables import Table
from recipes.common.locate import find, remark
from recipes.common.main import main
from recipes.common.recipe import Examples, Method, Option, Recipe, seeded_split
from recipes.common.record import split_by_text

FILES = ("all_data_with_identities.csv", "all_data.csv", "civil_comments.csv", "train.csv", "*.csv", "*.parquet")
TEXT, TOXICITY = ("comment_text", "comment", "text"), ("toxicity", "target")
SPLITS = {"train": 0, "val": 1, "validation": 1, "test": 2, "test_public": 2, "test_private": 2}
WILDS_IDENTITIES = ["male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white"]
AGGREGATES = {
    "LGBTQ": ["homosexual_gay_or_lesbian", "bisexual", "other_sexual_orientation", "transgender", "other_gender"],
    "other_religions": ["jewish", "hindu", "buddhist", "atheist", "other_religion"],
}
URL = "https://worksheets.codalab.org/rest/bundles/0x8cd3de0634154aeaad2ee6eb96723c6e/contents/blob/"


def read(root: Path, config: Any) -> Examples:
    identities = WILDS_IDENTITIES if getattr(config, "wilds", False) else [config.identity]
    table = Table(find(root, *FILES, columns=[*identities, "comment_text"]), [*TEXT, *TOXICITY, *identities])
    # Kaggle's file lacks WILDS' two aggregates, each of which is the highest of its parts.
    parts = {name: [name] if table.has(name) else AGGREGATES.get(name, [name]) for name in identities}
    columns = [column for each in parts.values() for column in each]
    text, toxicity = table.first_of(*TEXT), table.first_of(*TOXICITY)
    optional = [name for name in ("split", "article_id", "identity_annotator_count") if table.has(name)]
    rows = table.read([text, toxicity, *columns, *optional])
    toxic, scores = rows.numbers(toxicity), {column: rows.numbers(column, blank=np.nan) for column in columns}
    by_identity = {name: np.fmax.reduce([scores[column] for column in each]) for name, each in parts.items()}
    identity = np.fmax.reduce(list(by_identity.values()))
    for name, shares in {toxicity: toxic, **scores}.items():
        rows.require(~((shares < 0) | (shares > 1)), name, "is not a share from 0 to 1")

    annotated = ~np.isnan(identity)  # a blank means that nobody was asked, not that the identity is absent
    if "identity_annotator_count" in optional:
        annotated &= rows.numbers("identity_annotator_count", blank=0) > 0
    if not annotated.all():
        remark(f"{(~annotated).sum():,} of {len(annotated):,} comments have no identity annotation and are left out.")
    texts = rows.text(text, allow_blank=True)[annotated].tolist()

    def draw_split(chosen: np.ndarray, shares: tuple[float, ...]) -> np.ndarray:
        if "article_id" in optional:
            articles = np.array(rows.text("article_id").tolist())[annotated]
            return seeded_split(articles[chosen], shares, config.split_seed)
        return split_by_text([texts[row] for row in chosen], shares, config)

    if "split" in optional:
        split = np.array(list(SPLITS.values()))[rows.categories("split", list(SPLITS))][annotated]
        if not (split == 1).any():
            remark("the file has no validation split, so one seventh of its training split serves as one.")
            split[split == 0] = draw_split(np.flatnonzero(split == 0), (6 / 7, 1 / 7))
    else:
        remark(
            f"the file has no split, so its {'articles' if 'article_id' in optional else 'texts'} are split 60/10/30."
        )
        split = draw_split(np.arange(len(texts)), (0.6, 0.1, 0.3))

    identity = identity[annotated]
    flags = {name: each[annotated] >= 0.5 for name, each in by_identity.items()} if len(identities) > 1 else {}
    is_inclusive = config.identity_inclusive or bool(flags)
    if (halves := int((identity == 0.5).sum())) and not is_inclusive:
        remark(
            f"{halves:,} identity scores of exactly 0.5 count as no mention. WILDS counts them: --identity_inclusive."
        )
    mentioned = identity >= 0.5 if is_inclusive else identity > 0.5
    return Examples(
        [(text,) for text in texts],
        (toxic[annotated] >= 0.5).astype(np.int64),
        mentioned.astype(np.int64),
        split,
        flags=flags,
    )


RECIPE = Recipe(
    name="civilcomments",
    read=read,
    labels=("not toxic", "toxic"),
    attributes=("no mention", "mention"),
    where=f"CivilComments with identities is at {URL}, under CC0. Some comments are offensive.",
    url=URL,
    kind="text",
    model="google-bert/bert-base-uncased",
    max_tokens=300,
    batch_size=16,
    epochs=3,
    erm=Method(lr=1e-5, weight_decay=0.01),
    dro=Method(lr=1e-5, weight_decay=0.01),
    published={"train": 269_038, "val": 45_180, "test": 133_782},
    options={
        "identity": Option("christian", str, "Any identity column."),
        "identity_inclusive": Option(False, bool, "Count a score of exactly 0.5 as a mention, as WILDS does."),
        "wilds": Option(False, bool, "Use WILDS' 16 overlapping groups: eight identities, each toxic or not."),
        "split_seed": Option(0, int, "Of the split, when the file has none."),
    },
)

if __name__ == "__main__":
    main(RECIPE)
