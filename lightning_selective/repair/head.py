"""A linear head that repairs a trained model from held-out rows."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective import migrations
from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.certify.certificate import Certificate, certify
from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional import SelectiveCurves, inputs, options, selective_curves
from lightning_selective.functional.confidence import log_odds, predict
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.rows import Encoding, checked_rows, class_ids
from lightning_selective.functional.tensors import without_casting
from lightning_selective.repair import fingerprints
from lightning_selective.repair.balancing import MIN_ROWS, Cells, tune
from lightning_selective.text import listing

STATE_VERSION = 2
FITTED_ROWS = (
    "These rows fitted the head, so a certificate from them would not hold. Certify on fresh rows, such as those of "
    "`trainer.test`."
)


class BalancedHead(nn.Module):
    """A linear head on the features that enter a model's last layer, with each cell given equal weight.

    A cell is a pair of a group and a true class. With no groups, the cells are the classes.

    Refitting a last layer this way is due to Kirichenko, Izmailov and Wilson (2023). The head has two uses, and
    neither needs a group at prediction time. `confidence` is a second opinion: the model's predictions stay, and those
    that the head doubts are abstained on first. Calling the head gives refitted logits in place of the model's.

    It does no harm. Out of fold, its lowest cell must beat both the softmax response and abstaining at random, by a
    standard error. Otherwise it warns, and both uses return the model's own confidence and logits.

    Args:
        coverage: The average coverage at which the second opinion must help.
        max_cost: The most average accuracy that either use may give up out of fold, such as 0.01. The head is blended
            with the model as far as that takes.
        seed: Of the folds.
        layer: For the callback: the name of the layer whose inputs are the features. By default it is found.
        max_bytes: For the callback: the most memory that the collected rows and their fit take. Beyond it, the large
            cells are sampled.

    Attributes:
        helps: Whether the fitted head changes anything.
        out_of_fold: After `fit`, the rows' ``(confidence, logits)`` from fits that did not see them.
        notes: After `fit`, sentences on the cells that were too small.

    Examples:
        >>> generator = torch.Generator().manual_seed(0)
        >>> target, place = torch.randint(2, (2, 2000), generator=generator)
        >>> features = torch.stack([target, place], 1) + 0.3 * torch.randn(2000, 2, generator=generator)
        >>> preds = features[:, 0] + 2 * features[:, 1] - 1.5  # a model that leans on the place
        >>> head = BalancedHead().fit(features, preds, target, 2 * target + place)
        >>> bool((head(features, preds).argmax(1) == target).float().mean() > 0.9), head.helps
        (True, True)
    """

    weight: Tensor
    bias: Tensor
    fitted_rows: Tensor
    """The signatures of the rows that fitted it."""
    model_weights: Tensor
    """From the callback: the checksums of the weights that made those rows."""
    layer_weights: Tensor
    """From the callback: the checksum of the last layer's weight."""
    input_type: InputType = "logits"
    decision_threshold = 0.5
    # How far each use moves from the model's own logits to the head's.
    opinion_blend = refit_blend = 0.0
    out_of_fold: tuple[Tensor, Tensor] | None = None
    notes: tuple[str, ...] = ()
    _takes_one_score = False

    def __init__(
        self,
        *,
        coverage: float = 0.8,
        max_cost: float | None = None,
        seed: int = 0,
        layer: str | None = None,
        max_bytes: int = 2**28,
    ) -> None:
        super().__init__()
        self.coverage = options.check_float("coverage", coverage, "(0, 1)")
        self.max_cost = None if max_cost is None else options.check_float("max_cost", max_cost, "[0, 1]")
        self.seed = options.check_int("seed", seed, 0)
        self.max_bytes = options.check_int("max_bytes", max_bytes, 1)
        if not isinstance(layer, str | None):
            raise TypeError(f'`layer` must be the name of a layer, such as "net.fc", got {layer!r}.')
        self.layer = layer
        for name in ("weight", "bias", "fitted_rows"):
            self.register_buffer(name, torch.empty(0).float())
        for name in ("model_weights", "layer_weights"):
            self.register_buffer(name, torch.empty(0).long())

    @property
    def helps(self) -> bool:
        return self.opinion_blend > 0

    def fit(
        self,
        features: Tensor,
        preds: Tensor,
        target: Tensor,
        groups: Tensor | None = None,
        *,
        clusters: Tensor | None = None,
        group_weights: Numbers | None = None,
        sample_weight: Tensor | None = None,
        group_names: Sequence[str] | None = None,
        input_type: InputType | None = None,
        decision_threshold: float = 0.5,
    ) -> "BalancedHead":
        """Fit on rows that the model was not trained on, on the features' device, and return the head.

        Args:
            features: ``[N, D]``: what enters the model's last layer.
            preds: The model's output for those rows.
            target: ``[N]`` class ids.
            groups: ``[N]`` ids or boolean ``[N, G]`` membership. Each group that occurs needs 10 rows. Smaller
                cells are pooled within their class.
            clusters: ``[N]`` ids. A cluster's rows stay in one fold.
            group_weights: The groups' shares in the population that ``coverage`` and ``max_cost`` are about.
            sample_weight: ``[N]``: how many rows of that population each row stands for, in place of those shares.
            group_names: For error messages.
            input_type: What ``preds`` are.
            decision_threshold: With two classes, the probability above which the model predicts class 1.
        """
        inputs.check_preds(preds)
        _check_features(features, preds)
        if groups is None:
            groups = preds.new_zeros(len(preds), dtype=torch.int64)
        inputs.check_tensor("groups", groups)
        size = groups.shape[1] if groups.ndim == 2 else max(int(groups.long().max()) + 1, 1)
        for one_each in (group_names, group_weights):  # these may go on to groups without rows
            size = size if one_each is None else len(one_each)
        curves = selective_curves(  # it raises on bad rows
            preds,
            target,
            groups,
            size,
            coverages=[1],
            group_weights=group_weights,
            input_type=input_type,
            ignore_index=None,
            decision_threshold=decision_threshold,
            clusters=clusters,
        )
        if not curves.group_count.any():
            raise ValueError("`groups` puts no row in any group, so there is nothing to balance. Check its columns.")
        names = options.check_group_names(group_names, size)
        for name, rows in zip(names, curves.group_count, strict=True):
            if 0 < rows < MIN_ROWS:
                raise ValueError(
                    f"{name} has only {rows} row(s), too few to fit and check the head: each group needs {MIN_ROWS}. "
                    "Add rows, merge it with another group, or leave it out with Groups(min_rows=...)."
                )

        classes = inputs.num_classes(preds)
        members = as_members(groups, size).cpu()
        target = class_ids(target, classes, None).cpu()
        mass = torch.ones(len(target))
        if group_weights is not None:
            mass = weighted_mass(members, curves)
        elif sample_weight is not None:
            inputs.check_column("sample_weight", sample_weight, preds)
            mass = sample_weight.cpu().float()
        cells = Cells(members[:, members.any(0)], target, clusters)
        if not cells.is_judged.any():
            raise ValueError(f"No class has {MIN_ROWS} rows, which it takes to fit and check the head. Add rows.")

        self.input_type = input_type or "logits"
        self.decision_threshold = float(decision_threshold)
        self._takes_one_score = inputs.is_single_score(preds)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            self.weight, self.bias, logits = tune(features.float(), target, classes, cells, self.seed)
            self.fitted_rows = fingerprints.signatures(features)
            self.model_weights = self.layer_weights = target.new_empty(0)
            self._choose_blends(logits, preds.cpu(), target, cells, mass)
            logits = logits.to(preds.device)
            confidence = self._opinion(logits, preds, self.opinion_blend)
            self.out_of_fold = confidence, self._blend(logits, preds, self.refit_blend)

        self.notes = ()
        if cells.is_pooled.any():
            self.notes = (
                f"{cells.is_pooled.sum():,} row(s) in cells of under {MIN_ROWS} rows were pooled by class. "
                f"{(~cells.is_judged).sum():,} pool(s) are still that small, so the head was not checked on them.",
            )
        if group_names is not None or groups.ndim == 2:  # bare ids need not be consecutive
            self.note_absent_groups(names, curves)
        return self

    def note_absent_groups(self, names: Sequence[str], curves: SelectiveCurves) -> None:
        """Warn of the groups that have no row in the ``curves`` of the fitted rows."""
        absent = [name for name, rows in zip(names, curves.group_count, strict=True) if not rows]
        if absent:
            note = f"The head was fitted without any row of {listing(absent)}, so it may do harm there. Add such rows."
            self.notes += (note,)
            warn(note)

    def confidence(self, features: Tensor, preds: Tensor) -> Tensor:
        """``[N]``: the head's log-odds for the class that the model predicted."""
        return self._opinion(self._own_logits(features, preds), preds, self.opinion_blend)

    def forward(self, features: Tensor, preds: Tensor) -> Tensor:
        """``[N, K]``: the refitted logits."""
        return self._blend(self._own_logits(features, preds), preds, self.refit_blend)

    def certify(
        self,
        features: Tensor,
        preds: Tensor,
        target: Tensor,
        groups: Tensor,
        num_groups: int,
        *,
        refit: bool = False,
        clusters: Tensor | None = None,
        group_names: Sequence[str] | None = None,
        **goal: Any,
    ) -> Certificate:
        """`certify_threshold` for the second opinion, or for the ``refit``. Rows that fitted the head certify nothing.

        ``goal`` is its ``accuracy`` or a budget for ``review``, and any of ``delta``, ``class_accuracy``,
        ``min_group_coverage`` and ``coverages``.
        """
        rule = rule_of(without_rows(self), refit)
        scores, confidence = (self(features, preds), None) if refit else (preds, self.confidence(features, preds))
        refusal = FITTED_ROWS if self.has_seen(fingerprints.signatures(features)) else None
        encoding = Encoding(num_groups, rule.input_type, None, rule.decision_threshold)
        encoded = checked_rows(encoding, scores, target, groups, confidence, clusters, is_own=False)
        rows = CalibrationSet.decode(encoded, rule, options.check_group_names(group_names, num_groups))
        return certify(rows._replace(refusal=refusal), **goal)

    def has_seen(self, signatures: Tensor) -> bool:
        """Whether any of the rows with these signatures fitted the head."""
        return fingerprints.share_rows(migrations.head_signatures(self.fitted_rows).cpu(), signatures.cpu())

    def checksum(self) -> int:
        """The number by which a rule names this head."""
        blends = self.bias.new_tensor([self.opinion_blend, self.refit_blend])
        return int(fingerprints.checksum(torch.cat([self.weight.flatten(), self.bias, blends])))

    # From the head's own logits to its two uses

    def _own_logits(self, features: Tensor, preds: Tensor) -> Tensor:
        """``[N, K]``, in float32 even under autocast. ``preds`` are only checked."""
        if not self.weight.numel():
            raise ValueError("This BalancedHead is not fitted. Call fit(features, preds, target, groups) first.")
        inputs.check_preds(preds)
        inputs.check_tensor("features", features)
        classes, width = self.weight.shape
        if features.shape != (preds.shape[0], width) or inputs.num_classes(preds) != classes:
            raise ValueError(
                f"`features` must have shape [{preds.shape[0]}, {width}], the width that the head was fitted on, and "
                f"`preds` must be of {classes} classes. They have {list(features.shape)} and {list(preds.shape)}."
            )
        if self._takes_one_score and not inputs.is_single_score(preds):
            raise ValueError(
                "This BalancedHead was fitted on one score a row, but `preds` has two columns. If they are the logits "
                "of two classes, pass preds[:, 1] - preds[:, 0]. If they are two labels, pass this head's column."
            )
        device = features.device  # the model may have moved
        operands = features.float(), self.weight.to(device), self.bias.to(device)
        if not torch.is_autocast_enabled(device.type):  # an export should record no change of autocast
            return nn.functional.linear(*operands)
        with torch.autocast(device.type, enabled=False):
            return nn.functional.linear(*operands)

    def _blend(self, logits: Tensor, preds: Tensor, share: float) -> Tensor:
        """``[N, K]``: move ``share`` of the way from logits whose argmax is the model's prediction to the head's."""
        if share == 1:
            return logits
        start = preds.float()
        is_single = inputs.is_single_score(preds)
        if self.input_type == "probabilities":
            start = start.logit() if is_single else start.log()
        if is_single or self.decision_threshold != 0.5:
            odds = log_odds(start) - math.log(self.decision_threshold / (1 - self.decision_threshold))
            start = nn.functional.pad(odds[:, None], (1, 0))
        if share == 0:
            return start
        return share * logits + (1 - share) * start.clamp(-1e4, 1e4)

    def _opinion(self, logits: Tensor, preds: Tensor, share: float) -> Tensor:
        """``[N]``: the blended log-odds of the model's prediction, or with no blend the model's softmax response."""
        prediction, response = predict(preds, self.input_type, self.decision_threshold)
        if not share:
            return response
        logits = self._blend(logits, preds, share)
        chosen = prediction.long()[:, None]
        odds = logits.gather(1, chosen)[:, 0] - logits.scatter(1, chosen, -math.inf).logsumexp(1)
        return odds.masked_fill(response.isnan(), math.nan)

    def _choose_blends(self, logits: Tensor, preds: Tensor, target: Tensor, cells: Cells, mass: Tensor) -> None:
        """For each use, choose the furthest blend within ``max_cost``, if its out-of-fold ``logits`` clearly gain."""
        was_right = predict(preds, self.input_type, self.decision_threshold)[0] == target
        everything = torch.ones_like(was_right)

        def outcome(refit: bool, share: float) -> tuple[Tensor, Tensor]:
            """Which rows are right, and which are kept, under one use at this blend."""
            if refit:
                return self._blend(logits, preds, share).argmax(1) == target, everything
            confidence = self._opinion(logits, preds, share)
            ranked, order = confidence.sort(descending=True)
            last = (mass[order].double().cumsum(0)[:-1] < self.coverage * mass.sum()).sum()
            return was_right, confidence >= ranked[last]

        def average(is_right: Tensor, is_kept: Tensor) -> Tensor:
            return mass[is_kept & is_right].sum() / mass[is_kept].sum()

        def choose(refit: bool) -> float:
            own = outcome(refit, 0)
            at_random = was_right, everything  # random abstention leaves each cell's accuracy as it is
            to_beat = max(sum(cells.lowest_accuracy(*rival)) for rival in (own, at_random))
            for tenths in range(10, 0, -1):
                new = outcome(refit, tenths / 10)
                if self.max_cost is None or average(*own) - average(*new) <= self.max_cost:
                    return tenths / 10 if cells.lowest_accuracy(*new)[0] > to_beat else 0
            return 0

        self.opinion_blend = choose(refit=False)
        self.refit_blend = choose(refit=True) if self.helps else 0
        if not self.helps:
            warn(
                "BalancedHead cannot beat both the model's own softmax response and abstaining at random, so it "
                f"changes nothing: out of fold, with coverage={self.coverage:g} and max_cost={self.max_cost}, its "
                "lowest cell shows no clear gain."
            )

    # Saving

    def get_extra_state(self) -> Tensor:
        """A tensor and not a dict, so that safetensors can store it."""
        is_probabilities = self.input_type == "probabilities"
        values = [self.opinion_blend, self.refit_blend, is_probabilities, self.decision_threshold]
        return torch.tensor([STATE_VERSION, *values, self._takes_one_score], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        _, values = split_state(state, STATE_VERSION, "BalancedHead")
        self.opinion_blend, self.refit_blend, is_probabilities, self.decision_threshold, *later = values
        self._takes_one_score = any(later)
        self.input_type = "probabilities" if is_probabilities else "logits"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        for name, buffer in list(self.named_buffers()):  # their shapes come from the fit
            setattr(self, name, state_dict.get(prefix + name, buffer).to(buffer, copy=True))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BalancedHead":
        return super()._apply(without_casting(fn), recurse)


class LabelHeads(nn.ModuleList):
    """With several labels, a `BalancedHead` for each, in the labels' order."""

    @property
    def helps(self) -> bool:
        return any(head.helps for head in self)


Head = BalancedHead | LabelHeads
"""What a repair fits. Code that takes one works on the list that `heads_of` gives."""


def heads_of(head: Head) -> list[BalancedHead]:
    """Return each label's head. Without labels, that is a list of one."""
    return [each for each in head.modules() if isinstance(each, BalancedHead)]


def joined(heads: Sequence[BalancedHead], has_labels: bool) -> Head:
    """Undo `heads_of`."""
    return LabelHeads(heads) if has_labels else heads[0]


def without_rows(head: Head) -> Head:
    """Copy the head to the CPU, without the signatures and scores of the rows that fitted it."""
    with torch.inference_mode(False):
        head = copy.deepcopy(head)
        for each in heads_of(head):
            each.fitted_rows = torch.empty(0)
            each.out_of_fold = None
        return head.cpu()


def rule_of(heads: Head, refit: bool, column: int | None = None) -> Rule:
    """Return one label's decision rule, under the refit or the second opinion. The rule holds ``heads``."""
    head = heads_of(heads)[column or 0]
    classes = len(head.bias)
    if refit:
        return Rule(classes, column=column, head=head.checksum(), module=heads)
    if not head.helps:
        return Rule(classes, head.input_type, head.decision_threshold, column=column)
    return Rule(
        classes, head.input_type, head.decision_threshold, "second_opinion", column, head.checksum(), module=heads
    )


def split_state(state: Tensor, newest: int, owner: str) -> tuple[int, list[float]]:
    """Return the version and the values of a module's extra state, or raise if they cannot be read."""
    version, *values = state.tolist()
    is_cut_short = len(values) <= version  # every version has more values than its number
    if version > newest or is_cut_short or state.dtype != torch.float64:
        raise ValueError(
            f"The saved {owner} has version {version:g} with {len(values)} values in {state.dtype}. This package "
            f"reads up to version {newest} in float64. Upgrade it, or save the state again without casting."
        )
    return int(version), values


def as_members(groups: Tensor, size: int) -> Tensor:
    """Return boolean ``[N, size]`` membership, from ids or from such membership."""
    return groups if groups.ndim == 2 else groups[:, None] == torch.arange(size, device=groups.device)


def weighted_mass(members: Tensor, curves: SelectiveCurves) -> Tensor:
    """``[N]``: the share of the population that each row stands for, under the ``group_weights`` of its curves."""
    of_group = (curves.group_share / curves.group_count.clamp_min(1)).float()
    return (members * of_group.to(members.device)).sum(1)


def _check_features(features: Tensor, preds: Tensor) -> None:
    """Check the one argument of `fit` that the curves do not."""
    inputs.check_tensor("features", features)
    if features.ndim != 2 or not features.numel():
        raise ValueError(f"`features` must have shape [N, D], with rows to fit on, got {list(features.shape)}.")
    inputs.check_column("features", features[:, 0], preds)
    bad = (~features.isfinite()).any(1).sum()
    if bad:
        raise ValueError(f"`features` has {bad} row(s) with NaN or infinite values. Check the model for divergence.")
