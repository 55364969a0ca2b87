"""What a recipe declares: its data set, and the paper's settings for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

SPLITS = ("train", "val", "test")


@dataclass
class Examples:
    """Every row of a data set. Labels and attributes are positions in the recipe's names, and splits in `SPLITS`."""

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

    cluster: Sequence[str] | None = None
    """The independent unit of each row, such as its patient. Intervals and the verdict allow for it."""
    names: dict[str, Any] = field(default_factory=dict)
    """The recipe's ``labels`` and ``attributes``, if only the data can tell them."""

    @property
    def group(self) -> np.ndarray:
        """A number that rows share if they have the same label and attribute."""
        return self.label * (self.attribute.max(initial=1) + 1) + self.attribute

    def only(self, rows: np.ndarray) -> "Examples":
        def pick(column: Sequence[Any] | None) -> Any:
            return None if column is None else [column[row] for row in rows]

        return Examples(
            pick(self.inputs),
            self.label[rows],
            self.attribute[rows],
            self.split[rows],
            study=pick(self.study),
            flags={name: flag[rows] for name, flag in self.flags.items()},
            cluster=pick(self.cluster),
            names=self.names,
        )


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
    attributes: tuple[str, ...]
    where: str
    """Where to get the data, and on what terms."""
    kind: Literal["image", "text", "either"]
    model: str | None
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
    settings_for: Callable[[Any], dict[str, Any]] | None = None
    """The fields that depend on the user's options, such as the ``kind`` of a recipe that takes either."""

    def settled(self, config: Any) -> "Recipe":
        """The recipe as it is under these options."""
        return self if self.settings_for is None else replace(self, **self.settings_for(config))

    def count(self, examples: Examples, split: int) -> list[int]:
        """The rows of each group in one split: all the groups of the first label, then those of the second."""
        members = examples.flags.values() or [examples.attribute == value for value in range(len(self.attributes))]
        labels = [examples.label[is_member & (examples.split == split)] for is_member in members]
        return np.stack([np.bincount(each, minlength=len(self.labels)) for each in labels], 1).ravel().tolist()

    @property
    def group_names(self) -> list[str]:
        return [f"{label}/{attribute}" for label in self.labels for attribute in self.attributes]


def seeded_split(keys: Sequence[Any] | np.ndarray, shares: Sequence[float], seed: int) -> np.ndarray:
    """A split per row, the same for rows of one key, with these shares of the distinct keys.

    The keys are sorted first, so their order does not matter. Row numbers are therefore no keys.
    """
    distinct, index = np.unique(np.asarray(keys), return_inverse=True)
    rank = np.random.default_rng(seed).permutation(len(distinct))
    return np.searchsorted(np.round(np.cumsum(shares)[:-1] * len(distinct)), rank, side="right")[index]
