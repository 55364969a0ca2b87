"""One threshold at which every group reaches a target accuracy, with a guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.confidence import top_probability
from lightning_selective.functional.counting import find_thresholds
from lightning_selective.functional.curves import rank_batch
from lightning_selective.functional.inputs import num_classes
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import Ranking

_FEW_ROWS = 30
_TELLING_ROWS = 10  # fewer kept rows than this are no evidence that a threshold might work


@dataclass(frozen=True)
class Certificate:
    """The outcome of `certify_threshold`. ``str()`` explains it. Per-group fields are None unless ``certified``."""

    certified: bool
    threshold: float | None
    """Keep a row when its confidence is at least this: by default its softmax response, which is no probability.

    None if nothing is certified.
    """
    coverage: float
    """The share of the held-out rows kept; 0 if nothing is certified."""
    group_coverage: tuple[float, ...] | None
    group_accuracy: tuple[float, ...] | None
    """As observed on the held-out rows. The guarantee is about ``accuracy``, not about these."""
    blocking_group: int | None
    """The group that most stands in the way, if nothing is certified."""
    more_data_could_help: bool
    accuracy: float
    delta: float
    message: str
    own_confidence: bool
    """Whether ``threshold`` is on a ``confidence`` that was passed in, and not on the softmax response."""

    def __str__(self) -> str:
        return self.message


def certify_threshold(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    accuracy: float,
    delta: float = 0.05,
    min_group_coverage: float = 0.0,
    coverages: Numbers | None = None,
    confidence: Tensor | None = None,
    group_names: Sequence[str] | None = None,
    input_type: InputType = "logits",
    ignore_index: int | None = None,
) -> Certificate:
    """Find the lowest threshold at which, with probability ``1 − delta``, every group reaches ``accuracy``.

    The rows must be independent, drawn like those of deployment, and not used to train or pick the model. A candidate
    threshold passes if an exact binomial test passes for every group, at ``delta`` divided by the number of
    candidates. No curve is assumed to be monotone.

    Args:
        accuracy: The target for each group's accuracy on its kept rows.
        delta: The chance allowed of certifying a threshold that misses the target.
        min_group_coverage: Consider only thresholds that keep this share of each group's held-out rows.
        coverages: Where the candidates lie, chosen before seeing the data. By default ``√N / 2`` even steps, between 10
            and 200: more would weaken each test, and fewer would waste coverage.
        group_names: For the message. The other arguments are those of `functional.selective_curves`.

    >>> logits, groups = torch.linspace(0.01, 5, 2000), torch.arange(2000) % 2
    >>> target = (logits > 1).long()  # wrong on the least confident fifth
    >>> certificate = certify_threshold(logits, target, groups, 2, accuracy=0.99)
    >>> certificate.certified, round(certificate.coverage, 2), certificate.group_accuracy
    (True, 0.77, (1.0, 1.0))
    """
    num_groups = options.check_num_groups(num_groups)
    names = options.check_group_names(group_names, num_groups)
    accuracy, delta = options.check_float("accuracy", accuracy, "(0, 1)"), options.check_float("delta", delta, "(0, 1)")
    min_group_coverage = options.check_float("min_group_coverage", min_group_coverage, "[0, 1]")
    ranking = rank_batch(preds, target, groups, num_groups, confidence, input_type, ignore_index)
    classes = num_classes(preds) if confidence is None else None
    return certify_ranking(ranking, classes, names, accuracy, delta, min_group_coverage, coverages)


def certify_ranking(
    ranking: Ranking,
    classes: int | None,
    names: Sequence[str],
    accuracy: float,
    delta: float,
    min_group_coverage: float,
    coverages: Numbers | None = None,
) -> Certificate:
    """``classes`` is their number if the confidence is the softmax response, and None if it is the user's own."""
    total = ranking.total.cpu().numpy()
    sizes = total.sum(1)
    if coverages is None:
        steps = min(200, max(10, round(math.sqrt(sizes.sum()) / 2)))
        coverages = np.arange(steps, 0, -1) / steps
    grid = tuple(sorted(set(options.check_coverages(coverages, len(names))), reverse=True))

    # Each candidate keeps the rows strictly above an order statistic. Given that statistic, those rows are an
    # independent sample of what the candidate keeps in deployment, so the tests stay exact although the data placed it.
    pivots = find_thresholds(ranking, grid, None).cpu()
    thresholds = torch.nextafter(pivots, torch.full_like(pivots, torch.inf))
    if grid[0] == 1:
        thresholds[0] = 0.0 if classes else -torch.inf
    counts = ranking.kept(thresholds.nan_to_num(0.0, torch.inf, -torch.inf).to(ranking.total.device)).cpu().numpy()
    counts[:, :, (pivots == torch.inf).numpy() & (np.array(grid) < 1)] = 0  # nothing lies strictly above infinity
    kept, correct = counts.sum(1), counts[:, 1]
    level = delta / len(grid)
    p_values = stats.binom.sf(correct - 1, kept, accuracy)
    roomy = kept >= min_group_coverage * sizes[:, None] * (1 - 1e-12)
    passing = np.flatnonzero(((p_values <= level) & roomy).all(0))
    goal = f"{100 * accuracy:g}% accuracy in every group"
    own = classes is None

    if not len(passing):
        blocker, could_help, reason = _diagnose(kept, correct, total, roomy, p_values, accuracy, level, names)
        advice = (
            "More data could help." if could_help else "More data is unlikely to help: change the model or the target."
        )
        message = f"No threshold can be certified for {goal}. {reason} {advice}"
        return Certificate(False, None, 0.0, None, None, blocker, could_help, accuracy, delta, message, own)
    at = passing[0]
    coverage, shares = float(kept[:, at].sum() / sizes.sum()), kept[:, at] / sizes
    rule = f"a confidence of at least {thresholds[at].numpy()!s}"
    if classes:
        chance = top_probability(float(thresholds[at]), classes)
        rule = f"a softmax response of at least {thresholds[at].numpy()!s} (a top probability above {chance:.7g})"
    what = "every row" if at == 0 and grid[0] == 1 else f"the rows with {rule}"
    message = (
        f"Certified: with probability {100 * (1 - delta):g}%, keeping {what} gives {goal}. That is {coverage:.1%} "
        f"of the rows, and {shares.min():.1%} of {names[shares.argmin()]}, the least kept."
    )
    observed = tuple((correct[:, at] / kept[:, at]).tolist())
    return Certificate(
        True,
        float(thresholds[at]),
        coverage,
        tuple(shares.tolist()),
        observed,
        None,
        False,
        accuracy,
        delta,
        message,
        own,
    )


def _diagnose(
    kept: np.ndarray,
    correct: np.ndarray,
    total: np.ndarray,
    roomy: np.ndarray,
    p_values: np.ndarray,
    accuracy: float,
    level: float,
    names: Sequence[str],
) -> tuple[int, bool, str]:
    """The group that blocks, whether more data could help, and a sentence on why."""
    sizes, observed = total.sum(1), correct / np.maximum(kept, 1)
    allowed = roomy.all(0)
    if not allowed.any():
        group = int(roomy.sum(1).argmin())
        return group, False, f"No candidate keeps `min_group_coverage` of {names[group]}."
    # A small group leaves the question open unless even its few rows are clearly below the target.
    unknown = ((sizes < _FEW_ROWS) & (stats.binom.cdf(total[:, 1], sizes, accuracy) > 0.05))[:, None]
    hopeful = ((observed > accuracy) & (kept >= _TELLING_ROWS)) | unknown
    if (open_points := np.flatnonzero(hopeful.all(0) & allowed)).size:
        at = open_points[p_values[:, open_points].max(0).argmin()]
        group = int(p_values[:, at].argmax())
        perfect = math.ceil(math.log(level) / math.log(accuracy))
        return (
            group,
            True,
            (
                f"{names[group]} blocks: at best {correct[group, at]:,} of its {kept[group, at]:,} kept rows are "
                f"correct, too few to be sure (even without an error it takes {perfect:,})."
            ),
        )
    best = np.where((kept >= np.minimum(_TELLING_ROWS, sizes)[:, None]) & allowed, observed, 0).max(1)
    group = int(np.lexsort((best, (hopeful & allowed).sum(1)))[0])
    if hopeful[group, allowed].any():
        return (
            group,
            False,
            f"{names[group]} blocks: it reaches the target only at thresholds where another group does not.",
        )
    # Just short of the target is within the noise of the sample.
    close = ((stats.binom.cdf(correct, kept, accuracy) > 0.05) & (kept >= np.minimum(_FEW_ROWS, sizes)[:, None])).all(0)
    reason = f"{names[group]} blocks: no allowed threshold that keeps enough of it lifts it above {best[group]:.1%}."
    return group, bool((close & allowed).any()), reason
