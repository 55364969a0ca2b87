"""Waterbirds: waterbird or landbird, against a water or land background.

python -m recipes.waterbirds --data DIR --method dro
"""

from pathlib import Path
from typing import Any

from lightning_selective.tables import Table
from recipes.common.locate import find, places_in
from recipes.common.main import main
from recipes.common.recipe import Examples, Method, Recipe

COLUMNS = ["img_filename", "y", "place", "split"]
URL = "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz"


def read(root: Path, config: Any) -> Examples:
    table = Table(find(root, "metadata.csv", columns=["img_filename"]), COLUMNS)
    rows = table.read(COLUMNS)
    names = rows.text("img_filename").tolist()
    return Examples(
        inputs=names,
        label=rows.choices("y", [0, 1]),
        attribute=rows.choices("place", [0, 1]),
        split=rows.choices("split", [0, 1, 2]),
        locate_images=lambda: [table.path.parent / name.replace("\\", "/") for name in names],
        places=places_in(table),
    )


RECIPE = Recipe(
    name="waterbirds",
    read=read,
    labels=("landbird", "waterbird"),
    attributes=("land", "water"),
    where=f"Waterbirds is at {URL}, for non-commercial research and education; its images may not be passed on.",
    url=URL,
    kind="image",
    model="resnet50.tv_in1k",
    crop="resize_then_centre",
    batch_size=128,
    epochs=300,
    erm=Method(lr=1e-3, weight_decay=1e-4),
    dro=Method(lr=1e-5, weight_decay=1.0, adjustment=1.0),
    laptop_dro=Method(lr=0.01, weight_decay=0.05, adjustment=3.0),
    weight_by_training_shares=True,
    published={"train": [3498, 184, 56, 1057], "val": [467, 466, 133, 133], "test": [2255, 2255, 642, 642]},
)

if __name__ == "__main__":
    main(RECIPE)
