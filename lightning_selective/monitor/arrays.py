"""Users' arrays, lists and frames as the tensors that `evaluate` counts."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.options import check_unmasked, to_numpy
from lightning_selective.functional.tensors import wide_float
from lightning_selective.groups.cells import as_number, column_names, columns_of, distinct, is_table, sorted_values


def check_rows_match(**arguments: Any) -> None:
    """Refuse what would be lost by taking rows by position: a mask, or a pandas index that differs."""
    for name, value in list(arguments.items()):
        if isinstance(value, Mapping):
            arguments |= {f"{name}[{key!r}]": column for key, column in value.items()}
    for name, value in arguments.items():
        check_unmasked(name, value)
    indexes = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"`{name}` and `{indexes[0][0]}` have different pandas indexes, and rows are matched by position. "
                "Align them first, or pass .to_numpy() if their rows are in the same order."
            )


def as_tensor(name: str, values: Any, device: torch.device | None = None) -> Tensor:
    array = _as_array(values)
    if not isinstance(array, Tensor):
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise TypeError(f"`{name}` must be an array of numbers, got {array.dtype} of shape {array.shape}.")
        array = torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array.copy())
    if device is not None and array.dtype == torch.float64:
        array = array.to(wide_float(device))
    return array if device is None else array.to(device)


def _as_array(values: Any) -> Tensor | np.ndarray:
    if isinstance(values, Tensor):
        return values
    if isinstance(values, Mapping):
        return np.column_stack([_as_array(column) for column in values.values()])
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(values)
    array = np.asarray(values)
    if array.dtype != object or any(isinstance(cell, str) for cell in array.flat):
        return array
    if hasattr(values, "isna"):  # NumPy cannot read the missing value of pandas
        array = np.where(values.isna(), np.nan, array)
    return np.array(array.tolist(), dtype=np.float64)


def _is_text(array: Tensor | np.ndarray) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OU"


def read_outputs(
    preds: Any, target: Any, labels: Sequence[str] | None, ignore_index: int | None
) -> tuple[Tensor, Tensor, list[str] | None]:
    """The predictions and the target in one numbering of the classes, and the classes' names if there are no scores.

    ``preds`` are scores, unless they are one column of whole numbers, booleans or text.
    """
    if labels is not None:
        preds, target = _in_label_order(preds, labels), _in_label_order(target, labels)
    truth = _as_array(target)
    if isinstance(preds, list | tuple) and preds and np.ndim(truth):
        preds = _among_outputs(preds, truth)
    given = _as_array(preds)
    if 0 in given.shape:
        raise ValueError("`preds` is empty, so there is nothing to evaluate.")
    is_score = not _is_text(given) and as_tensor("preds", given).is_floating_point()
    if labels is None and not is_score and given.ndim == truth.ndim == 1:
        return _of_predicted_classes(preds, target, ignore_index)

    scores, columns = as_tensor("preds", given), _names_of(preds)
    if labels is None and truth.ndim == 1 and (len(columns) > 1 or _is_text(truth)):
        truth = _positions(target if _is_text(truth) else truth, columns, ignore_index)
    ids = as_tensor("target", truth, scores.device)
    if labels is None and len(columns) == 1 and scores.numel() == ids.numel():
        advice = "Give the column of class 1, or pass .to_numpy() if this is it."
        check_lone_column(columns[0], to_numpy(scores).ravel(), to_numpy(ids).ravel(), ["0", "1"], advice)
    return scores, ids, None


def _names_of(values: Any) -> list[str]:
    if is_table(values):
        return [str(name) for name in column_names(values)]
    name = None if isinstance(values, Tensor) else getattr(values, "name", None)
    return [] if name is None else [str(name)]


def _in_label_order(values: Any, labels: Sequence[str]) -> Any:
    """A table whose columns are the labels is read by name. One that uses their names otherwise is refused."""
    if not is_table(values):
        return values
    if set(labels) <= set(column_names(values)):
        return columns_of(values, labels)
    check_pairs(_names_of(values), labels, "`labels`")
    return values


def _among_outputs(parts: Sequence[Any], truth: Tensor | np.ndarray) -> Any:
    """The scores in a sequence of rows, of batches, or of a model's outputs, as Hugging Face gives them."""
    arrays = [part for part in parts if getattr(part, "ndim", 0) >= truth.ndim]
    if not arrays or (len(arrays) == len(truth) and len({part.shape for part in arrays}) == 1):
        return parts
    if sum(map(len, arrays)) == len(truth):
        return torch.cat([as_tensor("preds", part) for part in arrays])
    whole = [part for part in arrays if part.shape[: truth.ndim] == truth.shape and part.ndim <= truth.ndim + 1]
    if len(whole) > 1:  # the first output is the scores if it alone has a column for each class
        classes = len({*distinct(truth.ravel()).values} - {None, -100})
        widths = [part.shape[-1] for part in whole]
        if widths[0] == classes and classes not in widths[1:] and all(part.ndim > truth.ndim for part in whole):
            return whole[0]
    if len(whole) != 1:
        raise ValueError(
            f"`preds` holds arrays of shapes {[list(part.shape) for part in arrays[:5]]}, and `target` has shape "
            f"{list(truth.shape)}. Pass the scores alone, as in preds[0]."
        )
    return whole[0]


def _positions(target: Any, columns: list[str], ignore_index: int | None) -> Tensor:
    """The target as positions among the score columns. It holds their names, or numbers, which may be text."""
    column = distinct(target)
    values = [value for value in column.values if value not in (None, ignore_index)]
    by_name: dict = {value: column_of(_spelled(value), columns) for value in values}
    by_number: dict = {value: as_number(value) for value in values}
    is_named = len(columns) > 1 and None not in by_name.values()
    if is_named and not set(by_number.values()) <= set(range(len(columns))):
        return column.spread(_floats(by_name, column.values))
    if None in by_number.values():
        raise TypeError(
            f"`target` has the values {values[:10]}, and one of them names no column of `preds`. Number the classes "
            "from 0, in the order of the columns of `preds`, or name those columns after the classes."
        )
    check_class_order(columns, "Put the columns in that order.")
    if is_named and by_name != by_number:
        raise ValueError(
            f"The values {values[:10]} of `target` could be positions among the columns {columns[:10]}, or their "
            "names. Number the classes from 0, in the columns' order, and pass preds.to_numpy()."
        )
    return column.spread(_floats(by_number, column.values))


def _floats(positions: dict, values: list[Any]) -> list[float]:
    """NaN leaves out the rows of a value that has no position."""
    return [float(positions.get(value, np.nan)) for value in values]


def _spelled(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _of_predicted_classes(preds: Any, target: Any, ignore_index: int | None) -> tuple[Tensor, Tensor, list[str] | None]:
    said, true = distinct(preds), distinct(target)
    if None in said.values:
        raise BadValuesError(f"`preds` has {said.count([value is None for value in said.values]):,} missing row(s).")
    labels = [value for value in true.values if value not in (None, ignore_index)]
    numbers = {value: as_number(value) for value in [*labels, *said.values]}
    is_zero_or_one = set(numbers.values()) <= {0, 1}
    positions: dict[Any, Any] = numbers
    classes = ["0", "1"]
    if not is_zero_or_one:
        _check_one_coding(said.values, labels)
        ordered = sorted_values(labels) + sorted_values(list(set(said.values) - set(labels)))
        positions = {value: position for position, value in enumerate(ordered)}
        classes = [_spelled(value) for value in ordered] + (["other"] if len(ordered) == 1 else [])
    device = preds.device if isinstance(preds, Tensor) else None
    predicted = said.spread([int(positions[value]) for value in said.values]).to(device)
    ids = true.spread(_floats({value: positions[value] for value in labels}, true.values))
    # Only 0 and 1 say which class is the positive one. They become logits of one size.
    if is_zero_or_one:
        predicted = predicted - 0.5
    return predicted, ids.to(device), classes


def _check_one_coding(predicted: list[Any], labels: list[Any]) -> None:
    """Each side having values that the other lacks means two codings, as 0 and 1 against −1 and 1 are."""
    strays, unpredicted = set(predicted) - set(labels), set(labels) - set(predicted)
    spellings = {str(label).strip().casefold() for label in labels}
    is_misspelled = any(str(value).strip().casefold() in spellings for value in strays)
    if is_misspelled or (strays and unpredicted and 2 * len(strays) >= len(predicted)):
        raise BadValuesError(
            f"`preds` has the classes {sorted_values(list(strays))[:5]}, which `target` lacks: its classes are "
            f"{sorted_values(labels)[:10]}. Code both alike."
        )


# Score columns are matched to classes in the order given. If their names suggest another order, they are refused.

_SIDES = dict.fromkeys(("0", "neg", "negative", "false", "no"), 0)
_SIDES |= dict.fromkeys(("1", "pos", "positive", "true", "yes"), 1)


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
