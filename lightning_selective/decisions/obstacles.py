"""Why no threshold could be certified."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_selective.decisions.findings import FEW_ROWS
from lightning_selective.text import hundredths

_TELLING_ROWS = 10  # fewer kept rows than this are no evidence that a threshold might work


class Trials(NamedTuple):
    """The groups and classes that must reach a target (rows), at each candidate threshold (columns)."""

    names: Sequence[str]
    is_class: np.ndarray
    target: np.ndarray
    """One column."""
    total: np.ndarray
    """The wrong and the correct rows at full coverage."""
    kept: np.ndarray
    correct: np.ndarray
    roomy: np.ndarray
    """Whether the candidate keeps ``min_group_coverage``."""
    p_values: np.ndarray
    level: float


def diagnose(trials: Trials) -> tuple[int, bool, str]:
    """The row that blocks, whether more data could help, and a sentence on why."""
    passes, allowed = trials.p_values <= trials.level, np.asarray(trials.roomy.all(0))
    if passes.all(0).any() or not allowed.any():
        shares = trials.kept / np.maximum(trials.total.sum(1), 1)[:, None]
        at = int(passes.all(0).argmax())
        row = int(shares[:, at].argmin())
        kept = f"{trials.kept[row, at]:,} of the {trials.total[row].sum():,} rows of {trials.names[row]}"
        best = "the lowest threshold that reaches the target" if passes.all(0).any() else "the lowest threshold"
        return row, False, f"`min_group_coverage` blocks: {best} keeps only {kept}."
    suits_groups = passes[~trials.is_class].all(0) & allowed
    if not suits_groups.any():
        return _weakest(trials, np.flatnonzero(~trials.is_class), allowed)
    row, could_help, reason = _weakest(trials, np.flatnonzero(trials.is_class), suits_groups)
    return row, could_help, f"The groups alone could be certified, but `class_accuracy` is not met. {reason}"


def _weakest(trials: Trials, rows: np.ndarray, allowed: np.ndarray) -> tuple[int, bool, str]:
    """Which of these ``rows`` stands most in the way at the ``allowed`` thresholds."""
    names, level = [trials.names[row] for row in rows], trials.level
    accuracy, total, p_values = trials.target[rows], trials.total[rows], trials.p_values[rows]
    kept, correct = trials.kept[rows], trials.correct[rows]
    sizes, observed = total.sum(1), correct / np.maximum(kept, 1)
    # A small group leaves the question open unless even its few rows are clearly below the target.
    unknown = ((sizes < FEW_ROWS) & (stats.binom.cdf(total[:, 1], sizes, accuracy[:, 0]) > 0.05))[:, None]
    hopeful = ((observed > accuracy) & (kept >= _TELLING_ROWS)) | unknown
    if (open_points := np.flatnonzero(hopeful.all(0) & allowed)).size:
        at = open_points[p_values[:, open_points].max(0).argmin()]
        group = int(p_values[:, at].argmax())
        perfect = math.ceil(math.log(level) / math.log(accuracy[group, 0]))
        reason = (
            f"{names[group]} blocks: at best {correct[group, at]:,} of its {kept[group, at]:,} kept rows are "
            f"correct, too few to be sure (even without an error it takes {perfect:,} independent ones)."
        )
        return int(rows[group]), True, reason
    best = np.where((kept >= np.minimum(_TELLING_ROWS, sizes)[:, None]) & allowed, observed, 0).max(1)
    group = int(np.lexsort((best, (hopeful & allowed).sum(1)))[0])
    if hopeful[group, allowed].any():
        reason = f"{names[group]} blocks: it reaches the target only at thresholds where another group does not."
        return int(rows[group]), False, reason
    # Just short of the target is within the noise of the sample.
    close = ((stats.binom.cdf(correct, kept, accuracy) > 0.05) & (kept >= np.minimum(FEW_ROWS, sizes)[:, None])).all(0)
    most = hundredths(float(best[group]), float(accuracy[group, 0]))
    reason = f"{names[group]} blocks: no allowed threshold that keeps enough of it lifts it above {most}%."
    return int(rows[group]), bool((close & allowed).any()), reason
