"""Why no threshold could be certified."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_selective.decisions.findings import FEW_ROWS

_TELLING_ROWS = 10  # fewer kept rows than this are no evidence that a threshold might work


class Trials(NamedTuple):
    """The groups and classes that must reach a target (rows), at each candidate threshold (columns)."""

    names: Sequence[str]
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
    names, accuracy, total, kept, correct, roomy, p_values, level = trials
    sizes, observed = total.sum(1), correct / np.maximum(kept, 1)
    allowed = roomy.all(0)
    if not allowed.any():
        group = int(roomy.sum(1).argmin())
        return group, False, f"No candidate keeps `min_group_coverage` of {names[group]}."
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
        return group, True, reason
    best = np.where((kept >= np.minimum(_TELLING_ROWS, sizes)[:, None]) & allowed, observed, 0).max(1)
    group = int(np.lexsort((best, (hopeful & allowed).sum(1)))[0])
    if hopeful[group, allowed].any():
        return (
            group,
            False,
            f"{names[group]} blocks: it reaches the target only at thresholds where another group does not.",
        )
    # Just short of the target is within the noise of the sample.
    close = ((stats.binom.cdf(correct, kept, accuracy) > 0.05) & (kept >= np.minimum(FEW_ROWS, sizes)[:, None])).all(0)
    reason = f"{names[group]} blocks: no allowed threshold that keeps enough of it lifts it above {best[group]:.1%}."
    return group, bool((close & allowed).any()), reason
