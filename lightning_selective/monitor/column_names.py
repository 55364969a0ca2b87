"""What the columns' names say. Columns are paired by position, so names that say otherwise are refused."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

import numpy as np

_SIDES = dict.fromkeys(("0", "neg", "negative", "false", "no"), 0) | dict.fromkeys(
    ("1", "pos", "positive", "true", "yes"), 1
)


@lru_cache(maxsize=2**14)
def words(name: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"\d+|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)]


def _shared_start(lists: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))))


def own_parts(names: Sequence[str]) -> list[str]:
    """Each name without the words that all of them begin or end with.

    Examples:
        >>> own_parts(["prob_Mass", "prob_Pleural_Effusion"]), own_parts(["p0_mean", "p1_mean"])
        (['mass', 'pleural effusion'], ['0', '1'])
    """
    split = list(map(words, names))
    start = _shared_start(split)
    end = _shared_start([each[start:][::-1] for each in split])
    return [" ".join(each[start : len(each) - end]) for each in split]


def check_pairs(scores: Sequence[str], truths: Sequence[str], flag: str) -> None:
    """Raise if a score column is named after another truth column, or class, than the one in its place."""
    if len(scores) != len(truths) or len(scores) < 2:
        return
    parts = own_parts(scores)
    for at, (truth, own) in enumerate(zip(truths, own_parts(truths), strict=True)):
        named = [place for place, part in enumerate(parts) if part == own]
        named = named or [place for place, part in enumerate(parts) if f" {own} " in f" {part} "]
        if not named and len(own) > 2:  # as in "probmass"
            named = [place for place, part in enumerate(parts) if own in part]
        if own and named and at not in named and not (own.isdecimal() and sorted(parts) != sorted(own_parts(truths))):
            raise ValueError(
                f"{flag} contradicts the names of the score columns: {truth!r} would be paired with {scores[at]!r}, "
                f"and not with {scores[named[0]]!r}. List both in the same order."
            )


def check_class_order(scores: Sequence[str], advice: str = "") -> None:
    """Raise if the columns are numbered, or called negative and positive, in another order than they were given."""
    parts = own_parts(scores) if len(scores) > 1 else []
    numbers = [int(part) if part.isdecimal() else _SIDES.get(part, -1) for part in parts]
    if numbers and min(numbers) >= 0 and numbers != sorted(numbers):
        ordered = [name for _, name in sorted(zip(numbers, scores, strict=True))]
        raise ValueError(
            f"The first score column is class 0, the next class 1, and so on, but their names give the order "
            f"{' '.join(ordered[:12])}. {advice}"
        )


def column_of(label: str, columns: Sequence[str]) -> int | None:
    """The position of the one score column that is named after a class, as ``cat`` or ``logit_cat`` is."""
    if label in columns:
        return columns.index(label)
    spelled = " ".join(words(label))
    if not spelled or label.startswith("-"):
        return None
    whole = [" ".join(words(column)) for column in columns]
    endings = [" ".join(words(column)[-len(words(label)) :]) for column in columns]
    for parts in (whole, own_parts(columns), endings):
        if parts.count(spelled) == 1:
            return parts.index(spelled)
    return None


def check_lone_column(column: str, preds: np.ndarray, target: np.ndarray, classes: list[str], advice: str = "") -> None:
    """Raise if a lone score is that of class 0. A name is not enough, as a model's only output may be ``logit_0``."""
    name = f" {' '.join(words(column))} "
    names_zero, names_one = (f" {' '.join(words(each))} " in name for each in classes)
    if names_one or not (names_zero or any(_SIDES.get(word) == 0 for word in words(column))):
        return
    positives, negatives = preds[target >= 0.5], preds[(target >= 0) & (target < 0.5)]
    if len(positives) and len(negatives) and positives.clip(-1e9, 1e9).mean() < negatives.clip(-1e9, 1e9).mean():
        raise ValueError(
            f"A lone column is the score of class {classes[1]!r}, but by its name and its values {column!r} is that "
            f"of {classes[0]!r}. {advice}"
        )
