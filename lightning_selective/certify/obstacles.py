"""Why no threshold may be certified, with the remedy."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from lightning_selective.certify.calibration import Evidence
from lightning_selective.certify.candidates import Candidates
from lightning_selective.judge.findings import FEW_ROWS
from lightning_selective.judge.sentences import why_useless
from lightning_selective.text import hundredths, percent

TELLING_ROWS = 10  # fewer kept rows than this say little about a group or a class
_GOOD_AUC = 0.6
_CLASSES = ("negatives", "positives")


def useless_model(evidence: Evidence) -> str | None:
    """Why the model is no use at any threshold: it predicts one class, or is no better than chance."""
    by_class = evidence.samples.by_class(evidence.rule.classes)
    predicted = by_class[:, 1] + by_class[::-1, 0] if len(by_class) == 2 else None
    reason = why_useless(by_class, predicted)
    return reason and f"{reason} {_remedy(evidence)}"


def lost_class(evidence: Evidence, kept: np.ndarray, correct: np.ndarray) -> str | None:
    """Why a threshold fails one of two classes, given how many rows of each it keeps and gets right."""
    lost = np.flatnonzero(is_lost(kept, correct))
    if len(kept) != 2 or not len(lost):
        return None
    label, totals = lost[-1], evidence.samples.by_class(2).sum(1)
    counts = f"Of {totals[label]:,} {_CLASSES[label]}, {kept[label]:,} are answered and {correct[label]:,} are right."
    remedy = _remedy(evidence) if totals.all() else "Add rows of the class that has none."
    return f"{counts} {remedy} Set `class_accuracy` to require more of each class, or to 0 to accept this."


def is_lost(kept: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Whether a class has no answered row, or is wrong on most of them."""
    return (kept == 0) | (2 * correct < kept)


def _remedy(evidence: Evidence) -> str:
    """Tell a misplaced decision threshold from scores that do not part the classes."""
    samples, rule = evidence.samples, evidence.rule
    positives, negatives = samples.score[samples.target == 1], samples.score[samples.target == 0]
    if rule.classes != 2 or rule.confidence != "softmax_response":
        return "Improve the model, or with two classes move `decision_threshold`."
    auc = stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic / len(positives) / len(negatives)
    if auc < _GOOD_AUC:
        return f"The scores do not rank the classes well (AUC {auc:.2f}). Improve the model."
    reaching = np.count_nonzero(samples.score > 0)
    how_many = f"{reaching:,} of {samples.size:,} scores reach" if reaching else "No score reaches"
    return (
        f"{how_many} the decision threshold of {rule.decision_threshold:g}, though the ranking is good (AUC "
        f"{auc:.2f}). Move `decision_threshold`, or use triage."
    )


def diagnose(
    candidates: Candidates, names: Sequence[str], num_groups: int, targets: np.ndarray, allowed: np.ndarray
) -> tuple[str, int, bool]:
    """Why no ``allowed`` candidate passes, the row of the tables that blocks, and whether more data could help."""
    rows, passes = np.flatnonzero(targets), candidates.passes(targets)
    smallest = int(rows[candidates.total[rows].argmin()])
    if not candidates.total[smallest]:
        return f"{names[smallest]} blocks: it has no rows. Add some, or leave it out.", smallest, False
    if passes.all(0).any() or not allowed.any():
        at = max(np.flatnonzero(passes.all(0)), default=-1)
        shares = candidates.kept[rows, at] / candidates.total[rows, 0]
        row = int(rows[shares.argmin()])
        return f"`min_group_coverage` blocks: at best {percent(shares.min())} of {names[row]} is kept.", row, False
    suits_groups = passes[:num_groups].all(0) & allowed
    if not suits_groups.any():
        return _weakest(candidates, names, targets, rows[rows < num_groups], allowed)
    reason, row, could_help = _weakest(candidates, names, targets, rows[rows >= num_groups], suits_groups)
    return f"The groups alone could be certified, but `class_accuracy` is not met. {reason}", row, could_help


def _weakest(
    candidates: Candidates, names: Sequence[str], targets: np.ndarray, rows: np.ndarray, allowed: np.ndarray
) -> tuple[str, int, bool]:
    """Which of these ``rows`` stands most in the way at the ``allowed`` thresholds."""
    target, total = targets[rows, None], candidates.total[rows]
    kept, correct = candidates.kept[rows], candidates.correct[rows]
    observed, is_plausible = correct / np.maximum(kept, 1), stats.binom.cdf(correct, kept, target) > 0.05
    # A small group leaves the question open unless even its few rows are clearly below the target.
    is_unknown = (total < FEW_ROWS) & is_plausible[:, -1:]
    is_hopeful = (((observed > target) & (kept >= TELLING_ROWS)) | is_unknown) & allowed
    hopeful_points = np.flatnonzero(is_hopeful.all(0))
    if len(hopeful_points):
        p_values = stats.binom.sf(correct - 1, kept, target)
        at = hopeful_points[p_values[:, hopeful_points].max(0).argmin()]
        row = p_values[:, at].argmax()
        needed = math.ceil(math.log(candidates.level) / math.log(target[row, 0]))
        could_help = True
        reason = (
            f"at best {correct[row, at]:,} of its {kept[row, at]:,} kept rows are correct, too few to be sure (even "
            f"without an error it takes about {needed:,} independent ones). More data could help."
        )
    else:
        best = np.where((kept >= np.minimum(TELLING_ROWS, total)) & allowed, observed, 0).max(1)
        row = np.lexsort((best, is_hopeful.sum(1)))[0]
        # Just short of the target is within the noise of the sample.
        could_help = bool((is_plausible & (kept >= np.minimum(FEW_ROWS, total)) & allowed).all(0).any())
        most = hundredths(best[row], target[row, 0])
        reason = f"no allowed threshold that keeps enough of it lifts it above {most}%."
        if is_hopeful[row].any():
            reason = "it reaches the target only at thresholds where another group does not."
        reason += " More data could help." if could_help else " Improve the model, or lower the target."
    return f"{names[rows[row]]} blocks: {reason}", int(rows[row]), could_help
