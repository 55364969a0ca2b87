"""What a recipe declares: its data set, and the paper's settings for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

SPLITS = ("train", "val", "test")


@dataclass
class Examples:
    """Every row of a data set. A group is ``2 * label + attribute``, and a split is a position in `SPLITS`."""

    inputs: Sequence[Any]
    """Image names, or tuples of one or two texts."""
    label: np.ndarray
    attribute: np.ndarray
    split: np.ndarray
    locate_images: Callable[[], list[Path]] | None = None
    """Turns ``inputs`` into files. It is a function so that ``--inspect`` need not look for them."""
    places: Callable[[list[int]], list[str]] | None = None
    """The file and line of some rows, for error messages."""
    study: Sequence[str] | None = None
    """Rows of one study are evaluated together."""
    flags: dict[str, np.ndarray] = field(default_factory=dict)
    """Overlapping identities. If there are any, each with each label is a group, and ``attribute`` is "any of them"."""

    @property
    def group(self) -> np.ndarray:
        return 2 * self.label + self.attribute

    def count(self, split: int, labels: int) -> list[int]:
        """The rows of each group."""
        if not self.flags:
            return np.bincount(self.group[self.split == split], minlength=2 * labels).tolist()
        of_label = [(self.split == split) & (self.label == label) for label in range(labels)]
        return [int(flag[rows].sum()) for rows in of_label for flag in self.flags.values()]

    def only(self, rows: np.ndarray) -> "Examples":
        study = None if self.study is None else [self.study[row] for row in rows]
        flags = {name: flag[rows] for name, flag in self.flags.items()}
        inputs = [self.inputs[row] for row in rows]
        return Examples(inputs, self.label[rows], self.attribute[rows], self.split[rows], study=study, flags=flags)


@dataclass(frozen=True)
class Method:
    lr: float
    weight_decay: float
    adjustment: float = 0.0


@dataclass(frozen=True)
class Option:
    default: Any
    type: Any
    help: str


@dataclass(frozen=True)
class Recipe:
    name: str
    read: Callable[[Path, Any], Examples]
    labels: tuple[str, ...]
    attributes: tuple[str, str]
    where: str
    """Where to get the data, and on what terms."""
    kind: Literal["image", "text"]
    model: str
    batch_size: int
    epochs: int
    erm: Method
    dro: Method
    published: dict[str, list[int] | int]
    """The rows of each split: per group where that is known for certain, or else in all."""
    laptop_dro: Method | None = None
    """Settings for DRO on frozen features, where they have been chosen on validation data."""
    url: str | None = None
    checksum: str | None = None
    """Of the archive at ``url``, as pooch takes it."""
    max_tokens: int | None = None
    crop: Literal["resize_then_centre", "centre_square", "none"] = "none"
    weight_by_training_shares: bool = False
    options: dict[str, Option] = field(default_factory=dict)

    @property
    def group_names(self) -> list[str]:
        return [f"{label}/{attribute}" for label in self.labels for attribute in self.attributes]


def seeded_split(keys: Sequence[Any] | np.ndarray, shares: Sequence[float], seed: int) -> np.ndarray:
    """A split per row, the same for rows of one key, with these shares of the distinct keys."""
    distinct, index = np.unique(np.asarray(keys), return_inverse=True)
    rank = np.random.default_rng(seed).permutation(len(distinct))
    return np.searchsorted(np.round(np.cumsum(shares)[:-1] * len(distinct)), rank, side="right")[index]
