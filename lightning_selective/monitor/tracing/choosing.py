"""Decides which of a step's comparisons is its prediction, and checks that the rest of the step agrees with it.

The comparison whose scores and targets are counted is the *lead*. docs/support.md gives these rules for users.
"""

import math
import warnings

import torch
from torch import Tensor
from torchmetrics.functional import classification

from lightning_selective.functional.inputs import LEFT_OUT
from lightning_selective.monitor.tracing.comparisons import CHANGED
from lightning_selective.monitor.tracing.errors import UnreadableError
from lightning_selective.monitor.tracing.lineage import NOWHERE, follow
from lightning_selective.monitor.tracing.masks import Figure, rows_of_any, settle_rows
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.values import Comparison

_NAME_THE_THRESHOLDS = (
    "it holds its thresholds in a tensor. Name them, as probabilities, with one for each label:\n\n"
    "    SelectiveCallback(..., decision_threshold=[...])\n"
)
_HIDDEN_THRESHOLD = (
    "it logs a number that it computes from its scores outside torch, where a threshold cannot be seen. Name the "
    "probability above which it predicts class 1:\n\n    SelectiveCallback(..., decision_threshold=...)\n"
)
_OF_RANKS = (classification.binary_auroc, classification.binary_average_precision)
_AT_ONE_HALF = (
    classification.binary_accuracy,
    classification.binary_f1_score,
    classification.binary_precision,
    classification.binary_recall,
)


class Chooser:
    """Finds the prediction of one traced step.

    Args:
        wanted: The user's pick among the step's candidates, if there is one.
        has_threshold: Whether the user gave a decision threshold, which then replaces any of the step's own.
    """

    def __init__(self, step: Step, wanted: int | None, has_threshold: bool) -> None:
        self._batch, self._tracer, self._wanted, self._has_threshold = step.batch, step.tracer, wanted, has_threshold
        self._comparisons, self._sums = step.tracer.comparisons, step.tracer.sums
        found = [each for each in self._comparisons.found if each.target.size and not each.is_internal]
        self._found = [each for each in found if each.origins] or found

    def read(self, is_first: bool) -> Reading | None:
        """Return None if no scores were compared with a target. Only the first batch may wait for the device."""
        if not self._found:
            return None
        own = self._on_the_target()
        sound = [each for each in own if not _flaw(each)]
        if not sound:
            raise UnreadableError(f"in {own[0].name}, {_flaw(own[0])}")
        losses = [each for each in own if each.kind != "metric"]
        metrics = [each for each in sound if each.kind == "metric"]
        metrics = [each for each in metrics if not each.is_weak] or metrics
        lead, others = self._by_metrics(metrics, losses) if metrics else (self._by_loss(losses), sound)

        # A metric that cannot lead must still agree with the lead, unless it asks another question.
        for each in own:
            if each.flaw == CHANGED:
                is_other_question = metrics and each.target.identity is not metrics[0].target.identity
                if not is_other_question and not each.target.is_one_hot:
                    others.append(each)
            elif each.kind == "metric" and each not in sound and each.layers & lead.layers:
                others.append(each)
        others = [each for each in others if each is not lead]

        if is_first:
            self._check_target(lead, others)
        reading = self.read_lead(lead, others)
        if not metrics and self._may_hide_threshold(lead):
            reading.refuse(_HIDDEN_THRESHOLD, torch.tensor(not _are_usual_figures(self._sums.host_numbers, reading)))
        return reading

    # Choosing the lead

    def _candidates(self) -> list[list[Comparison]]:
        """Group the sound comparisons by their network output and target, in the order of the step."""
        candidates: dict[object, list[Comparison]] = {}
        for each in self._found:
            if not _flaw(each):
                candidates.setdefault((each.layers, each.origins), []).append(each)
        return list(candidates.values())

    def _several(self) -> UnreadableError:
        """Offer the candidates. The cuts of an ordinal model are left out, as none of them is its prediction."""
        lines = [
            f"\n    SelectiveCallback(..., predict_fn={number})  # {first.name}"
            for number, (first, *_) in enumerate(self._candidates())
            if first.target.form not in ("test", "is")
        ]
        offer = f". Choose one:\n{''.join(lines)}\n" if len(lines) > 1 else ""
        names = ", ".join(each.name for each in self._found[:4])
        return UnreadableError(f"it has several candidates, and does not show which is its prediction: {names}{offer}")

    def _on_the_target(self) -> list[Comparison]:
        """Keep the comparisons with the step's target. Of several, it is the only one both measured and trained on."""
        found = self._found
        if self._wanted is not None:
            candidates = self._candidates()
            if self._wanted >= len(candidates):
                raise UnreadableError(
                    f"predict_fn={self._wanted} asks for a candidate, but it has only {len(candidates)}"
                )
            return candidates[self._wanted]
        if not found[0].origins:
            return found
        strong = [each for each in found if not each.is_weak] or found
        strong = [each for each in strong if not each.is_weak and each.kind != "by hand"] or strong
        strong = [each for each in strong if not each.origins <= each.group_columns] or strong
        metrics = [each for each in strong if each.kind == "metric"]
        own = [each for each in found if each.origins & (metrics or strong)[0].origins]
        is_trained_on = metrics and any(each.kind != "metric" for each in own)
        if not set(metrics if is_trained_on else strong) <= set(own):
            raise self._several()
        return own

    def _by_metrics(self, metrics: list[Comparison], losses: list[Comparison]) -> tuple[Comparison, list[Comparison]]:
        """Return the lead of a step that shows its prediction, and the comparisons that must agree with it."""
        # Of several predictions, that which is made from the scores of most losses is taken.
        trained = {each.layers for each in losses}
        trained |= {layers for layers, origins in self._comparisons.mixings if origins & metrics[0].origins}
        support = {each: sum(bool(each.layers & layers) for layers in trained) for each in metrics}
        best = [each for each in metrics if support[each] == max(support.values())]
        if len({each.layers for each in best}) > 1:
            raise self._several()
        lead = max(best, key=_size)
        related = [each for each in losses if each.layers & lead.layers] or losses[:1]
        others = best + [each for each in related if each.kind == "loss" or not _flaw(each) or not support[lead]]

        thresholds = {0.5} if self._has_threshold else {round(each.scores.threshold or 0.5, 6) for each in best}
        if len(thresholds) > 1:
            raise UnreadableError(
                f"it decides at several thresholds, {sorted(thresholds)}. Name the one that ships:\n\n"
                f"    SelectiveCallback(..., decision_threshold={min(thresholds - {0.5}):g})\n"
            )
        scores = lead.scores
        if scores.unnormalised.is_adjusted or scores.is_adjusted or scores.is_reversed or thresholds != {0.5}:
            return lead, others
        # A loss on the same output leads instead, as it knows the temperature that an argmax ignores.
        for loss in related:
            is_alike = loss.layers == lead.layers and loss.scores.classes == scores.classes
            if is_alike and not _flaw(loss) and _size(loss) >= _size(lead):
                return loss if loss.kind == "loss" or _size(loss) > _size(lead) else lead, others
        return lead, others

    def _by_loss(self, losses: list[Comparison]) -> Comparison:
        """Return the loss on a network's plain output, unless the step has another head or another decision."""
        if len({each.layers for each in losses}) > 1:
            raise self._several()
        lead = max((each for each in losses if not _flaw(each)), key=self._rank)
        for layers, origins in self._comparisons.mixings if self._wanted is None else ():
            is_output = not all(layer.is_hidden for layer in layers)
            if is_output and origins & lead.origins and not layers & lead.layers:
                raise UnreadableError(f"besides {lead.name}, other scores meet the target, as with an auxiliary head")
        for decision in self._comparisons.decisions:
            if not decision.value.layers & lead.layers:
                continue
            if decision.class_dim is not None and decision.classes == lead.scores.classes and decision.is_adjusted:
                raise UnreadableError("it predicts from adjusted scores, and compares them out of sight")
            threshold = decision.threshold or 0.5
            if self._lacks_threshold(lead) and abs(threshold - 0.5) > 1e-6 and threshold < 1:
                raise UnreadableError(
                    f"it applies the threshold {threshold:g}, and does not compare the result with the target. If that "
                    f"is its decision, say so:\n\n    SelectiveCallback(..., decision_threshold={threshold:g})\n"
                )
        return lead

    def _rank(self, loss: Comparison) -> tuple[int, ...]:
        """Prefer torch's own losses, then the step's own loss if it is masked, then the largest."""
        is_own = loss in dict(self._sums.own_loss)
        is_masked = any(mask.form != "is" and not mask.columns <= loss.group_columns for mask in loss.target.masks)
        return loss.kind == "loss", is_own and is_masked, _size(loss), is_own

    def _lacks_threshold(self, lead: Comparison) -> bool:
        return lead.scores.classes == 2 and not self._has_threshold

    def _may_hide_threshold(self, lead: Comparison) -> bool:
        """Tell whether the step logs numbers that it may have made by a threshold on its scores, outside torch."""
        exported = [
            each.is_decided for each in self._tracer.exported if each.layers & lead.layers and not each.comparisons
        ]
        return bool(self._sums.host_numbers and exported) and not any(exported) and self._lacks_threshold(lead)

    # Checking it

    def _check_target(self, lead: Comparison, others: list[Comparison]) -> None:
        """Raise unless the target is the batch's, and cannot be a mask. A product with either looks the same."""
        if not lead.origins:
            if not self._batch.has_copy_of(lead.target.tensor):
                raise UnreadableError(
                    f"the target of {lead.name} does not come from the batch, as in a contrastive loss"
                )
        elif all(each.is_weak for each in (lead, *others)):
            known = lead.target.columns | lead.group_columns
            for place, column in enumerate(self._batch.columns):
                is_alike = place not in known and column.lineage.size == lead.target.size
                if is_alike and ((column.tensor == 0) | (column.tensor == 1)).all():
                    raise UnreadableError(
                        f"in {lead.name}, the scores are multiplied by what may be a mask and not the target"
                    )

    def read_lead(self, lead: Comparison, others: list[Comparison]) -> Reading:
        """Read the lead with its masks applied, and add a fault wherever one of the ``others`` contradicts it."""
        reading, everyone = Reading(lead, self._has_threshold), [lead, *others]
        target = reading.target
        for each in everyone:
            if each.ignore_index is not None and each.ignore_index != LEFT_OUT:
                reading.keep(target != each.ignore_index)
        if any(each.drops_invalid for each in everyone):
            reading.keep(reading.is_class())
        if lead.name.startswith("nll_loss") and reading.input_type is None:
            is_off = reading.scores.float().logsumexp(1).abs() > 0.05
            reading.refuse(f"{lead.name} is not on log-probabilities", is_off & reading.is_class())
            reading.input_type = "logits"
        if lead.is_weak or (lead.kind == "by hand" and "negatives" not in lead.forms and lead.scores.classes == 2):
            reading.refuse("what it multiplies the scores with is not a target of 0 or 1", (target > 0) & (target < 1))

        # Most steps have no mask and only one prediction, so their values need no look.
        has_masks = any(each.lineage or each.kept is not None or any(self._sums.ends_of(each)) for each in everyone)
        if has_masks or not all(_predicts_alike(lead, other) for other in others):
            figures = self._sums.figures(reading)
            reading.counted = rows_of_any(figures)
            for other in others:
                figures += self._check_agreement(reading, other)
            if len(figures) > 1:
                settle_rows(reading, figures)
        return reading

    def _check_agreement(self, reading: Reading, comparison: Comparison) -> list[Figure]:
        """Refuse a comparison that contradicts the reading, and return its figures in terms of the reading's rows."""
        lead, value, is_changed = reading.comparison, comparison.scores.value, comparison.flaw == CHANGED
        if is_changed and value.size != comparison.target.size:
            raise UnreadableError(f"in {comparison.name}, {CHANGED}")
        is_cut = value.form == "cut" and comparison.layers == lead.layers and lead.scores.classes == 2
        if (is_cut and self._has_threshold) or (comparison.flaw and comparison.kind == "metric" and not is_changed):
            return []

        other, device = Reading(comparison, self._has_threshold), reading.counted.device
        figures = [figure._replace(rows=figure.rows.to(device)) for figure in self._sums.figures(other)]
        is_used, target = rows_of_any(figures), other.target.to(device)
        if not is_changed:
            is_used = is_used & other.is_class().to(device) & (target != comparison.ignore_index)
        places: slice | Tensor = slice(None)
        is_known: bool | Tensor = True
        is_moved = lead.lineage or comparison.lineage or lead.target.lineage is not comparison.target.lineage
        if is_moved or len(other) != len(reading):
            found = self._places_in(reading, other).to(device)
            places, is_known = (found - 1).clamp_min(0), found > 0
            blank = found.new_zeros(len(reading) + 1)
            figures = [each._replace(rows=blank.index_add(0, found, each.rows.long())[1:] > 0) for each in figures]
        is_class = reading.is_class()[places]
        is_counted = reading.counted[places] & is_class & is_known

        is_plain = not (comparison.scores.is_adjusted or value.columns & comparison.origins or comparison.flaw)
        is_same_output = comparison.layers == lead.layers and is_plain and lead.kind == "loss"
        must_agree = comparison.kind == "metric" or is_same_output or not comparison.layers & lead.layers
        if must_agree and not _predicts_alike(lead, comparison):
            predicted = value.tensor.flatten() if is_changed else other.logits().argmax(1)
            reason = (
                _NAME_THE_THRESHOLDS if is_cut else f"{comparison.name} and {lead.name} are about different predictions"
            )
            reading.refuse(reason, reading.differs_from(predicted, places).to(device) & is_used & is_counted)
        if is_changed:
            return []
        other_rows = is_used & ~is_counted & ~(~is_class & is_known) & (target != lead.ignore_index)
        return [figure._replace(rows=figure.rows & reading.counted, other_rows=other_rows) for figure in figures]

    def _places_in(self, reading: Reading, other: Reading) -> Tensor:
        """For each of the other's predictions, find that of the reading with the same target, counted from 1, or 0."""
        ours, theirs = reading.comparison, other.comparison
        starts, size = self._batch.elements(ours.origins | theirs.origins)
        if not (ours.target.lineage and theirs.target.lineage and size):
            raise UnreadableError(f"it cannot be shown that {theirs.name} and {ours.name} agree")
        own = reading.place(follow(ours.target.lineage, starts, exact=False)).long()
        wanted = other.place(follow(theirs.target.lineage, starts, exact=False)).to(own)
        by_element = own.new_zeros(size + 1).scatter_(0, own, torch.arange(1, len(own) + 1, device=own.device))
        return by_element[wanted].masked_fill(wanted == NOWHERE, 0)


def _flaw(comparison: Comparison) -> str:
    """Say why a comparison cannot lead, if it cannot."""
    scores, forms = comparison.scores.unnormalised, comparison.forms
    if comparison.flaw:
        return comparison.flaw
    shows_target = "same" in forms or {"positives", "negatives"} <= forms
    if comparison.kind != "loss" and (not shows_target or "inverted" in forms):
        return "it does not show which class the scores stand for"
    if scores.value.columns & comparison.origins and comparison.layers:
        return "the scores depend on the target, as with the margin of ArcFace"
    if comparison.kind != "metric" and scores.is_adjusted:
        return "something is added to the network's output on its way there, as with a class prior"
    if any(map(comparison.is_breakdown, comparison.target.masks)):
        return "it is about some rows only, picked by their class, group or scores"
    return ""


def _size(comparison: Comparison) -> int:
    """Count a comparison's predictions."""
    return comparison.target.size // (comparison.scores.spread if comparison.is_one_hot else 1)


def _predicts_alike(lead: Comparison, other: Comparison) -> bool:
    """Tell whether both are made from the very same scores in the same way."""
    one, two = lead.scores, other.scores
    return (
        one.unnormalised.value.is_same(two.unnormalised.value)
        and one.value.lineage is two.value.lineage
        and one.classes > 1
        and one.is_reversed == two.is_reversed
        and lead.target.lineage is other.target.lineage
        and not other.flaw
    )


def _are_usual_figures(numbers: list[float], reading: Reading) -> bool:
    """Tell whether each number that was computed outside torch is a figure with no threshold, or with that of ½.

    One batch may agree by chance, so each is checked. To compute them, the step has already synchronised.
    """
    is_counted = reading.is_class() & reading.all_counted()
    logits = reading.logits().cpu()[is_counted.cpu()]
    target = (reading.target[is_counted] >= 0.5).long().cpu()
    if not len(target):
        return True
    odds = logits[:, 1] - logits[:, 0]
    ranks = odds.unique(return_inverse=True)[1] / len(odds)  # Probabilities near 1 tie, and logits do not.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A batch may have one class.
        figures = [float(figure(scores, target)) for figure in _OF_RANKS for scores in (odds.sigmoid(), ranks)]
        figures += [float(figure((odds > 0).long(), target)) for figure in _AT_ONE_HALF]
    if target.min() == target.max():
        figures += [0.0, 0.5]  # Steps log these where a figure is not defined.
    return all(math.isnan(number) or any(abs(number - figure) < 1e-6 for figure in figures) for number in numbers)
