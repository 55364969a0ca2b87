"""Users' arrays, lists and frames as the tensors that `evaluate` counts, with the classes numbered from 0.

Score columns are matched to classes in the order given. Where a name says otherwise, it is followed or refused. The
audit command matches them with the same functions.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_selective.functional.inputs import BadValuesError, num_classes
from lightning_selective.functional.options import check_unmasked
from lightning_selective.functional.tensors import wide_float
from lightning_selective.groups import cells

UNLABELLED = ("-1", "-1.0", "-100", "?", "-", "na", "n/a", "nan", "null", "unknown", "unlabelled", "unlabeled")
"""What people write in place of a label."""
_CLASS_0, _CLASS_1 = "no|false|negative|neg", "yes|true|positive|pos"


def check_rows_match(**arguments: Any) -> None:
    """Refuse what would be lost by taking rows by position: a mask, or a pandas index that differs."""
    for name, value in list(arguments.items()):
        if isinstance(value, Mapping):
            arguments |= {f"{name}[{key!r}]": column for key, column in value.items()}
    indexed = [name for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, value in arguments.items():
        check_unmasked(name, value)
        if name in indexed and not value.index.equals(arguments[indexed[0]].index):
            raise ValueError(
                f"`{name}` and `{indexed[0]}` have different pandas indexes, and rows are matched by position. "
                "Align them first, or pass .to_numpy() if their rows are in the same order."
            )


def as_tensor(name: str, values: Any, device: torch.device | None = None) -> Tensor:
    """Return the argument ``name`` as a tensor, or raise if it is not an array of numbers."""
    tensor = _tensor_or_text(values)
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        raise TypeError(f"`{name}` must be an array of numbers, got {tensor.dtype} of shape {list(tensor.shape)}.")
    if device and tensor.dtype == torch.float64:
        tensor = tensor.to(wide_float(device))
    return tensor.to(device)


def _tensor_or_text(values: Any) -> Tensor | np.ndarray:
    """Return a table, or rows, of numbers as a tensor, and anything else as an array."""
    if isinstance(values, Mapping):
        return torch.column_stack([as_tensor(*column) for column in values.items()])
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(values)
    array = cells.tensor_or_array(values)
    if array.dtype == object and not any(isinstance(cell, str) for cell in array.ravel()):
        # The cells are lists, or some are pandas' missing value.
        return torch.from_numpy(np.array(np.where(pd.isna(array), np.nan, array).tolist(), float))
    return array


def read_outputs(
    preds: Any, target: Any, labels: Sequence[str] | None, ignore_index: int | None
) -> tuple[Tensor, Tensor, list[str] | None]:
    """Return the predictions and the target in one numbering, and the classes' names if there are no scores.

    ``preds`` are scores, unless they are one column of whole numbers, booleans or text.
    """
    if labels is not None:
        preds, target = _in_label_order(preds, labels), _in_label_order(target, labels)
        check_pairs(_names_of(preds), _names_of(target), "`target`")
    truth = _tensor_or_text(target)
    if isinstance(preds, list | tuple):
        preds = _find_scores(preds, truth)
    given = _tensor_or_text(preds)
    if given.ndim == truth.ndim == 1 and not (isinstance(given, Tensor) and given.is_floating_point()):
        return number_predicted_classes(preds, target, ignore_index)

    scores, columns = as_tensor("preds", given), _names_of(preds)
    if truth.ndim == 1 and (len(columns) > 1 or not isinstance(truth, Tensor)):
        truth = _number_target(target, columns, num_classes(scores), ignore_index)
    ids = as_tensor("target", truth, scores.device)
    if labels is None and len(columns) == 1 and scores.numel() == ids.numel():
        advice = "Give the column of class 1, or pass .to_numpy() if this is it."
        check_lone_column(columns[0], scores.ravel(), ids.ravel(), "0", advice)
    return scores, ids, None


def _names_of(values: Any) -> list[str]:
    """Return the names of a table's columns, or the one name of a series."""
    names = cells.column_names(values) if cells.is_table(values) else [getattr(values, "name", None)]
    return [str(name) for name in names if name is not None]


def _in_label_order(values: Any, labels: Sequence[str]) -> Any:
    """A table whose columns are the labels is read by name. One that uses their names otherwise is refused."""
    if cells.is_table(values):
        if set(labels) <= set(cells.column_names(values)):
            return cells.columns_of(values, labels)
        check_pairs(_names_of(values), labels, "`labels`")
    return values


def _find_scores(parts: Sequence[Any], truth: Tensor | np.ndarray) -> Any:
    """Return the scores in a sequence of rows, of batches, or of a model's outputs, as Hugging Face gives them."""
    arrays = [part for part in parts if getattr(part, "ndim", -1) in (truth.ndim, truth.ndim + 1)]
    if not arrays or len(arrays) == len(truth):
        return parts
    if sum(map(len, arrays)) == len(truth):
        return torch.cat([as_tensor("preds", part) for part in arrays])
    # The first output is the scores if it alone has a column for each class.
    classes = {*cells.distinct(truth.ravel()).values} - {None, -100}
    shapes = [tuple(part.shape) for part in arrays]
    if shapes[0] != (*truth.shape, len(classes)) or shapes[0] in shapes[1:]:
        raise ValueError(
            f"`preds` holds arrays of shapes {shapes[:5]}, and `target` has shape {tuple(truth.shape)}. Pass the "
            "scores alone, as in preds[0]."
        )
    return arrays[0]


def _number_target(target: Any, columns: list[str], count: int, ignore_index: int | None) -> Tensor:
    """Return the target as positions among the score columns. NaN leaves a row out."""
    column = cells.distinct(target)
    labels = [value for value in column.values if value not in (None, ignore_index)]
    ids = class_ids(list(map(_as_text, labels)), columns, count, "or pass preds.to_numpy() and class ids from 0")
    if np.isnan(ids).any():
        raise TypeError(
            f"`target` has the values {labels[:10]}, and one of them names no column of `preds`. Number the classes "
            "from 0, in the order of the columns of `preds`, or name those columns after the classes."
        )
    return _look_up(column, dict(zip(labels, ids, strict=True)))


def _look_up(column: cells.Coded, ids: Mapping[Any, Any]) -> Tensor:
    """Return the id of each row's value, or NaN if it has none."""
    return column.spread([float(ids.get(value, np.nan)) for value in column.values])


def _as_text(value: Any) -> str:
    """Spell a label. Missing values turn a column of integers into floats, so 1.0 is "1"."""
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def number_predicted_classes(preds: Any, target: Any, ignore_index: int | None) -> tuple[Tensor, Tensor, list[str]]:
    """Return each row's predicted and true class, and the classes' names.

    Only 0 and 1, or false and true, say which class is the positive one. Such predictions become logits of one size.
    The classes are sorted, unless the target is a `pandas.Categorical`, which lists them.
    """
    predicted, true = cells.distinct(preds), cells.distinct(target)
    if None in predicted.values:
        raise BadValuesError("`preds` has missing values. Give every row a class, or drop those that have none.")
    labels = cells.sorted_values([value for value in true.values if value != ignore_index])
    marks = [label for label in labels if str(label).lower() in UNLABELLED and label not in predicted.values]
    if isinstance(target, pd.Categorical):
        found = set(labels)
        labels = [label for label in map(cells.plain, target.categories) if label in found]
    elif marks:
        raise BadValuesError(
            f"`target` has the value {marks[0]!r}, which may mark a row without a label. If so, make it NaN. If it is "
            "a class, pass pandas.Categorical(target)."
        )
    strays = cells.sorted_values(list(set(predicted.values) - set(labels)))
    ids: dict = {value: cells.as_number(value) for value in labels + strays}
    is_zero_or_one = set(ids.values()) <= {0, 1}
    if not is_zero_or_one:
        _check_one_coding(predicted.values, labels, strays)
        ids = {value: position for position, value in enumerate(ids)}
    predicted_ids = _look_up(predicted, ids)
    true_ids = _look_up(true, {label: ids[label] for label in labels})
    if is_zero_or_one:
        return predicted_ids - 0.5, true_ids, ["0", "1"]
    classes = list(map(_as_text, ids))
    return predicted_ids.long(), true_ids, classes if len(classes) > 1 else [*classes, "other"]


def _check_one_coding(predicted: list[Any], labels: list[Any], strays: list[Any]) -> None:
    """Each side having values that the other lacks means two codings, as 0 and 1 against −1 and 1 are.

    ``strays`` are the predicted values that are no labels.
    """
    spellings = {str(label).strip().casefold() for label in labels}
    is_misspelled = any(str(value).strip().casefold() in spellings for value in strays)
    if is_misspelled or (set(labels) - set(predicted) and 2 * len(strays) >= len(predicted)):
        raise BadValuesError(
            f"`preds` has the classes {strays[:5]}, which `target` lacks: its classes are {labels[:10]}. Code both "
            "alike."
        )


# What the names of score columns say about their classes


def _phrase(name: str) -> str:
    """Return a name's words in lower case, with spaces around each, so that whole words can be looked for.

    It is split at marks, digits and capitals. A sign that joins no words is kept, as in "p_-1", "ER+" or ">5".
    """
    words = re.findall(r"(?<![^\W_])-\d+|[+-](?![^\W_])|[<>]|\d+|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)
    return f" {' '.join(words).casefold()} "


def _own_parts(names: Iterable[str], whole_words: bool = False) -> list[str]:
    """Return each name without the start and the end that all of them have: any letters, or only ``whole_words``.

    Examples:
        >>> _own_parts(["prob_Mass", "prob_Pleural_Effusion"]), _own_parts(["catlogit", "birdlogit"])
        (['mass', 'pleural effusion'], ['cat', 'bird'])
    """
    parts = list(map(_phrase, names))
    for _ in ("start", "end"):  # each pass turns the names around
        shared = os.path.commonprefix(parts)  # noqa: RUF071
        if whole_words:
            shared = shared[: shared.rfind(" ") + 1]
        parts = [part.removeprefix(shared)[::-1] for part in parts]
    return list(map(str.strip, parts))


def class_ids(labels: list[str], columns: list[str], count: int, remedy: str) -> np.ndarray:
    """Return the class of each label, or NaN. Which text means which score is never guessed from the alphabet.

    The labels are the names of the score columns, or else numbers, which the caller checks. If the ``count`` of
    classes is two, false and true, or no and yes, are 0 and 1. ``remedy`` ends the message of a refusal.
    """
    by_name = _find_columns(labels, columns)
    is_named = not np.isnan(by_name).any()
    if is_named and not set(labels) <= set(map(str, range(len(columns)))):
        return by_name

    words = cells.TRUTH_WORDS if count == 2 else {}
    by_number = pd.to_numeric([words.get(label.casefold(), label) for label in labels], errors="coerce")
    # Words become digits even inside a name, so that "probyes" and "probno" differ as "prob1" and "prob0" do.
    with_digits = [re.sub(_CLASS_0, "0", re.sub(_CLASS_1, "1", name.casefold())) for name in columns]
    numbers = pd.to_numeric(_own_parts(with_digits, whole_words=True), errors="coerce")
    if not np.isnan(numbers).any() and any(np.diff(numbers) < 0):
        ordered = " ".join(np.take(columns, numbers.argsort()[:12]))
        raise ValueError(
            f"The first score column is class 0, the next class 1, and so on, but their names give the order "
            f"{ordered}. Put the columns in that order, {remedy}."
        )
    if is_named and any(by_name != by_number):
        raise ValueError(
            f"The labels {labels[:10]} could be positions among the columns {columns[:10]}, or the endings of their "
            f"names. Rename the columns, {remedy}."
        )
    return min(by_number, by_name, key=lambda ids: np.isnan(ids).sum())


def _find_columns(labels: list[str], columns: list[str]) -> np.ndarray:
    """Return the position of the one column that is named after each label, as ``cat`` or ``logit_cat`` is, or NaN."""
    found = np.full(len(labels), np.nan)
    if len(columns) < 2:
        return found
    names, phrases = np.array([columns, list(map(_phrase, columns))])
    letters, words = np.array([_own_parts(columns), _own_parts(columns, whole_words=True)])
    for at, label in enumerate(labels):
        phrase = _phrase(label)
        bare = phrase.strip()
        contains, ends = np.char.find(phrases, phrase) >= 0, np.char.endswith(phrases, phrase)
        # From the loosest match to the strictest, which has the last word.
        for matches in (letters == bare, contains, ends, words == bare, phrases == phrase, names == label):
            if matches.sum() == 1:
                found[at] = matches.argmax()
    if len(set(found)) < len(set(map(str.casefold, labels))):  # two classes cannot have one column
        found[pd.Index(found).duplicated(keep=False)] = np.nan
    return found


def check_pairs(scores: Sequence[str], truths: Sequence[str], flag: str) -> None:
    """Raise if a truth column, or a class, is named by other score columns than the one in its place."""
    if len(scores) != len(truths):
        return
    for whole_words in (True, False):
        parts, own_parts = _own_parts(scores, whole_words), _own_parts(truths, whole_words)
        for score, truth, own in zip(scores, truths, own_parts, strict=True):
            if own.isdecimal() and set(parts) != set(own_parts):  # one side counts from 0, and the other from 1
                continue
            sought = own if len(own) > 2 else f" {own} "  # a long name counts within a word, as in "probmass"
            named = [name for name, part in zip(scores, parts, strict=True) if sought in f" {part} "]
            if own and named and score not in named:
                raise ValueError(
                    f"{flag} contradicts the names of the score columns: {truth!r} would be paired with {score!r}, and "
                    f"not with {named[0]!r}. List both in the same order."
                )


def check_lone_column(column: str, preds: Any, target: Any, class_0: str, advice: str) -> None:
    """Raise if a lone score is that of class 0. A name is not enough, as a model's only output may be ``logit_0``."""
    if not re.search(rf"(?<!\d)(0|{_CLASS_0}|{re.escape(_phrase(class_0).strip())}) ", _phrase(column)):
        return
    scores, truth = torch.as_tensor(preds).float().clamp(-1e9, 1e9), torch.as_tensor(target)
    if scores[truth >= 0.5].mean() < scores[(truth >= 0) & (truth < 0.5)].mean():
        raise ValueError(
            f"A lone column is the score of class 1, but by its name and its values {column!r} is that of "
            f"{class_0!r}. {advice}"
        )
