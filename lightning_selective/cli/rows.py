"""The audit's rows: the columns that its flags name, from one file or from two that are joined on a key."""

import re
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lightning_selective.groups.cells import TRUTH_WORDS
from lightning_selective.monitor.arrays import UNLABELLED
from lightning_selective.tables.table import PRINTED, DataError, Table


class Rows:
    """Reads the files, joins them, and leaves out the rows that the flags say to.

    Attributes:
        output: The table with the model's output.
        truth: The table with the truth, which may be the same one. Any other column is looked for here first.
        truth_is_numeric: Whether the truth is columns or lists of zeros and ones, in place of a class.
        searched: The columns for ``--find``. The search looks for repeated ids in all of them, whichever it searches.
        skipped: How many rows were left out, for each reason. A count may be 0.
    """

    def __init__(self, arguments: Namespace) -> None:
        numeric = arguments.scores + arguments.confidence
        outputs = numeric + arguments.prediction + arguments.on[:1]
        truths = arguments.truths + arguments.on[-1:]
        groups = arguments.group + arguments.attribute + arguments.flag
        named = outputs + truths + arguments.cluster
        self._tables = [
            Table(
                path, named + groups, decimal=arguments.decimal, encoding=arguments.encoding, quoting=arguments.quotes
            )
            for path in filter(None, [arguments.file, arguments.truth])
        ]
        self.output, self.truth = self._tables[0], self._tables[-1]
        self.searched = list(arguments.find or [])
        if arguments.find is not None:
            for table in self._tables:
                self.searched += table.other_columns(named + arguments.find)

        self.skipped: Counter[str] = Counter()
        others = groups + arguments.cluster + self.searched
        if arguments.truth:
            self.output.read(outputs + [name for name in others if not self.truth.has(name)], numeric, self.searched)
            self.truth.read(truths + list(filter(self.truth.has, others)), optional=self.searched)
            self._join(arguments.on[0], arguments.on[-1], arguments.skip_unmatched)
        else:
            self.output.read(named + others, numeric, self.searched)
        self.truth_is_numeric = arguments.labels or len(arguments.target) > 1 or self.truth.holds_lists(truths[0])

        self.marks = arguments.skip_unlabelled
        if self.marks is not None:
            self.marks = list(map(str.lower, self.marks)) or UNLABELLED
            if not self.truth_is_numeric:
                labels = categories(self.truth, truths[0], allow_blank=True)
                self._leave_out("no label", labels.categories.str.lower().isin(["", *self.marks])[labels.codes])
            elif arguments.target:  # with several labels, each leaves out its own rows
                self._leave_out("no label", ~(self.shares_of_truth(arguments.target) >= 0.5).any(1))
        if arguments.skip_blank_groups:
            for name in arguments.group:
                self._leave_out("a blank group", self.table_with(name).text(name, allow_blank=True) == "")

    def table_with(self, name: str) -> Table:
        """Return the table in which to look for a column of groups or clusters."""
        return self.truth if self.truth.has(name) else self.output

    def shares_of_truth(self, names: list[str]) -> np.ndarray:
        """Return these columns side by side, with NaN where the truth is unknown."""
        return np.column_stack([shares(self.truth, name, self.marks or ()) for name in names])

    def _join(self, output_key: str, truth_key: str, may_skip: bool) -> None:
        """Put the rows of the truth in the order of the output's."""
        for table, name in ((self.output, output_key), (self.truth, truth_key)):
            problem = "repeats a key. Give --on a column that tells the rows apart"
            table.require(~table.text(name).duplicated(), name, problem)
        positions = pd.Index(self.truth.text(truth_key)).get_indexer(self.output.text(output_key))
        is_matched = positions >= 0
        if not (may_skip and is_matched.any()):
            problem = "is a key that the other file lacks. Write the keys alike, or pass --skip-unmatched"
            self.output.require(is_matched, output_key, problem)
            self.truth.require(np.bincount(positions, minlength=len(self.truth)), truth_key, problem)
        self.skipped["no match in the other file"] = len(self.output) + len(self.truth) - 2 * is_matched.sum()
        self.output.keep(np.flatnonzero(is_matched))
        self.truth.keep(positions[is_matched])

    def _leave_out(self, reason: str, is_left_out: np.ndarray | np.bool_) -> None:
        """Drop these rows from both tables, and count them."""
        if is_left_out.all():
            raise DataError(f"Every row of {self.output.path} has {reason}.")
        self.skipped[reason] += is_left_out.sum()
        for table in self._tables:
            table.keep(np.flatnonzero(~is_left_out))


def categories(table: Table, name: str, *, allow_blank: bool = False) -> pd.Categorical:
    """Return a column of labels, each in one spelling. The categories are in natural order: 2 before 10."""
    codes, found = pd.factorize(table.text(name, allow_blank=True))
    spellings = list(map(canonical, found.tolist()))
    column = pd.Categorical(spellings, sorted(set(spellings), key=_natural_order))[codes]
    problem = (
        "is a missing value. Fill it in. To leave out such rows, pass --skip-unlabelled for the truth, or "
        "--skip-blank-groups for a group"
    )
    table.require(allow_blank or column != "", name, problem)
    return column


def canonical(text: str) -> str:
    """Give one spelling to what looks the same: accents, no-break spaces, and 1 written "1.0" or "tensor(1)"."""
    text = unicodedata.normalize("NFC", re.sub("[\u00a0\u2007\u202f]", " ", text))
    if re.fullmatch(r"(tensor|array|(np|numpy|tf)\.\w+)\(.*\)", text):
        text = re.sub(PRINTED, "", text).strip("[]'")
    if re.fullmatch(r"-?\d\.\d{6,}e\+\d\d", text) and float(text).is_integer():  # as `np.savetxt` writes
        return str(int(float(text)))
    return re.sub(r"^(-?\d+)[.,](0{0,2}|0{4,})$", r"\1", text)  # "1.000" may be a thousand


def _natural_order(text: str) -> tuple:
    """Return a key that sorts numbers first, and then texts, with "ward 2" before "ward 10"."""
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return 0, float(text), text
    parts: list = re.split(r"(\d+)", text.casefold())
    parts[1::2] = map(int, parts[1::2])
    return 1, parts, text


def shares(table: Table, name: str, marks: Sequence[str] = ()) -> np.ndarray:
    """Return numbers from 0 to 1, or true and false, with NaN where unknown. A column of lists gives ``[N, L]``."""
    if not table.holds_lists(name):
        codes, found = pd.factorize(table.text(name, allow_blank=True))
        words = found.str.replace(PRINTED, "", regex=True).str.lower()
        meanings = TRUTH_WORDS | dict.fromkeys(["", *marks], np.nan)
        if words.isin(meanings).all():
            return words.map(meanings).to_numpy(float)[codes]
    values = table.numbers(name, blank=np.nan, marks=marks)
    if marks == UNLABELLED:
        values = np.where(values < 0, np.nan, values)
    problem = "is not from 0 to 1. Leave a cell blank where it is unknown, or for the truth pass --skip-unlabelled"
    table.require(~((values < 0) | (values > 1)), name, problem)
    return values
