"""A linear head that repairs a trained model from held-out rows."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective import migrations
from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.certify.certificate import Certificate, certify
from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional import inputs, options
from lightning_selective.functional.confidence import log_odds, predict
from lightning_selective.functional.curves import check_encoding, rank_rows
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.rows import encode_rows
from lightning_selective.functional.scores import settle
from lightning_selective.functional.tensors import without_casting
from lightning_selective.repair import balancing, fingerprints
from lightning_selective.repair.balancing import MIN_ROWS, Cells
from lightning_selective.text import percent

STATE_VERSION = 2
_BLENDS = [step / 10 for step in range(10, 0, -1)]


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
    model_weights: Tensor
    layer_weights: Tensor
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
        self.seed, self.max_bytes = options.check_int("seed", seed, 0), options.check_int("max_bytes", max_bytes, 1)
        if not isinstance(layer, str | None):
            raise TypeError(f'`layer` must be the name of a layer, such as "net.fc", got {layer!r}.')
        self.layer = layer
        self.input_type: InputType = "logits"
        self.decision_threshold = 0.5
        # How far each use moves from the model's own logits to the head's.
        self.opinion_blend = self.refit_blend = 0.0
        self.out_of_fold: tuple[Tensor, Tensor] | None = None
        for name in ("weight", "bias", "fitted_rows"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float32))
        for name in ("model_weights", "layer_weights"):  # checksums, which the callback records
            self.register_buffer(name, torch.empty(0, dtype=torch.int64))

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
            sample_weight: ``[N]``: how many rows of that population each row stands for, in their place.
            group_names: For error messages.
            input_type: What ``preds`` are.
            decision_threshold: With two classes, the probability above which the model predicts class 1.
        """
        input_type, target = settle(preds, target, input_type, None)
        members = _check_rows(features, preds, target, groups, group_names, input_type, decision_threshold)
        if clusters is not None:
            inputs.check_clusters(clusters, preds)
            if len(clusters.unique()) < balancing.FOLDS:
                raise ValueError(f"`clusters` has too few clusters to cross-validate: it takes {balancing.FOLDS}.")
        mass = _row_mass(target, members, group_weights, sample_weight)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            features, target = features.detach().float(), target.long()
            cells = Cells.of(members, target)
            if not cells.is_judged.any():
                raise ValueError(f"No class has {MIN_ROWS} rows, which it takes to fit and check the head. Add rows.")
            self.input_type, self.decision_threshold = input_type, float(decision_threshold)
            self._takes_one_score = inputs.is_single_score(preds)
            self.notes = _notes_on(cells, has_groups=groups is not None)
            fold = balancing.deal_folds(cells, len(target), clusters, self.seed).to(features.device)
            self.weight, self.bias, logits = balancing.tune(features, target, inputs.num_classes(preds), cells, fold)
            self.fitted_rows = fingerprints.signatures(features)
            self.model_weights = self.layer_weights = self.model_weights.new_empty(0)
            self._choose_blends(logits, preds, target, cells, clusters, mass)
            self.out_of_fold = self._confidence(logits, preds), self._blend(logits, preds, self.refit_blend)
        return self

    def confidence(self, features: Tensor, preds: Tensor) -> Tensor:
        """``[N]``: the head's log-odds for the class that the model predicted."""
        return self._confidence(self._own_logits(features, preds), preds)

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
        rule = self.rule(refit)
        scores, confidence = (self(features, preds), None) if refit else (preds, self.confidence(features, preds))
        given: dict[str, Any] = {"confidence": confidence, "clusters": clusters, "group_names": group_names}
        if self.has_seen(fingerprints.signatures(features)):
            given["refusal"] = FITTED_ROWS
        return certify(CalibrationSet.from_tensors(rule, scores, target, groups, num_groups, **given), **goal)

    def has_seen(self, signatures: Tensor) -> bool:
        return fingerprints.share_rows(migrations.head_signatures(self.fitted_rows).cpu(), signatures.cpu())

    def checksum(self) -> int:
        blends = self.bias.new_tensor([self.opinion_blend, self.refit_blend])
        return int(fingerprints.checksum(torch.cat([self.weight.flatten(), self.bias, blends])))

    def rule(self, refit: bool, column: int | None = None) -> Rule:
        """Return the decision rule of the refit or of the second opinion. The rule holds a copy of the head."""
        if refit:
            return Rule(len(self.bias), column=column, head=self.checksum(), module=without_rows(self))
        rule = Rule(len(self.bias), self.input_type, self.decision_threshold, column=column)
        if not self.helps:
            return rule
        return replace(rule, confidence="second_opinion", head=self.checksum(), module=without_rows(self))

    # From the head's own logits to its two uses

    def _own_logits(self, features: Tensor, preds: Tensor) -> Tensor:
        if not self.weight.numel():
            raise ValueError("This BalancedHead is not fitted. Call fit(features, preds, target, groups) first.")
        inputs.check_preds(preds)
        inputs.check_tensor("features", features)
        classes, width = self.weight.shape
        if features.shape != (preds.shape[0], width):
            raise ValueError(
                f"`features` must have shape [{preds.shape[0]}, {width}], the width that the head was fitted on, got "
                f"{list(features.shape)}."
            )
        if inputs.num_classes(preds) != classes:
            raise ValueError(f"`preds` has {inputs.num_classes(preds)} classes, but the head was fitted on {classes}.")
        if self._takes_one_score and not inputs.is_single_score(preds):
            raise ValueError(
                "This BalancedHead was fitted on one score a row, but `preds` has two columns. If they are the logits "
                "of two classes, pass preds[:, 1] - preds[:, 0]. If they are two labels, pass this head's column."
            )
        weight, bias = self.weight.to(features.device), self.bias.to(features.device)  # the model may have moved
        if not torch.is_autocast_enabled(features.device.type):
            return nn.functional.linear(features.float(), weight, bias)
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.linear(features.float(), weight, bias)

    def _model_logits(self, preds: Tensor) -> Tensor:
        """``[N, K]``, whose argmax is the model's prediction."""
        logits = preds.float()
        if self.input_type == "probabilities":
            logits = logits.logit() if inputs.is_single_score(preds) else logits.log()
        if not inputs.is_single_score(preds) and self.decision_threshold == 0.5:
            return logits
        odds = log_odds(logits) - math.log(self.decision_threshold / (1 - self.decision_threshold))
        return torch.stack([torch.zeros_like(odds), odds], 1)

    def _blend(self, logits: Tensor, preds: Tensor, share: float) -> Tensor:
        """Move ``share`` of the way from the model's logits to the head's."""
        if share == 0:
            return self._model_logits(preds)
        if share == 1:
            return logits
        return share * logits + (1 - share) * self._model_logits(preds).clamp(-1e4, 1e4)

    def _confidence(self, logits: Tensor, preds: Tensor) -> Tensor:
        prediction, response = predict(preds, self.input_type, self.decision_threshold)
        if not self.helps:
            return response
        logits, chosen = self._blend(logits, preds, self.opinion_blend), prediction.long().unsqueeze(1)
        odds = logits.gather(1, chosen).squeeze(1) - logits.scatter(1, chosen, -math.inf).logsumexp(1)
        return odds.masked_fill(response.isnan(), math.nan)

    def _choose_blends(
        self, logits: Tensor, preds: Tensor, target: Tensor, cells: Cells, clusters: Tensor | None, mass: Tensor
    ) -> None:
        """For each use, choose the furthest blend within ``max_cost``, if that is a clear gain."""
        right = predict(preds, self.input_type, self.decision_threshold)[0] == target
        everything = torch.ones_like(right)

        # Each use gives the rows that are right, and those that are kept.
        def opinion(share: float) -> tuple[Tensor, Tensor]:
            self.opinion_blend = share
            confidence = self._confidence(logits, preds)
            ranked, order = confidence.sort(descending=True)
            last = (mass[order].cpu().double().cumsum(0)[:-1] < self.coverage * float(mass.sum())).sum()
            return right, confidence >= ranked[int(last)]

        def refit(share: float) -> tuple[Tensor, Tensor]:
            return self._blend(logits, preds, share).argmax(1) == target, everything

        def average(right: Tensor, kept: Tensor) -> Tensor:
            return mass[kept & right].sum() / mass[kept].sum()

        def choose(use: Callable[[float], tuple[Tensor, Tensor]]) -> tuple[float, str]:
            own, at_random = use(0.0), (right, everything)  # random abstention leaves each cell's accuracy as it is
            rival, error = max(
                (balancing.lowest_accuracy(*each, cells, clusters) for each in (own, at_random)), key=sum
            )
            for share in _BLENDS:
                new = use(share)
                if self.max_cost is None or average(*own) - average(*new) <= self.max_cost:
                    lowest, _ = balancing.lowest_accuracy(*new, cells, clusters)
                    if lowest > rival + error:
                        return share, ""
                    return (
                        0.0,
                        f"the lowest cell reaches {percent(lowest)} against {percent(rival)}, no clear gain",
                    )
            return 0.0, f"it costs more average accuracy than max_cost={self.max_cost:g}"

        self.opinion_blend, reason = choose(opinion)
        self.refit_blend = choose(refit)[0] if self.helps else 0.0
        if not self.helps:
            warn(
                "BalancedHead cannot beat both the model's own softmax response and abstaining at random, so it "
                f"changes nothing: out of fold, at {percent(self.coverage, 0)} coverage, {reason}."
            )

    # Saving

    def get_extra_state(self) -> Tensor:
        """A tensor and not a dict, so that safetensors can store it."""
        is_probabilities = self.input_type == "probabilities"
        values = [STATE_VERSION, self.opinion_blend, self.refit_blend, is_probabilities, self.decision_threshold]
        return torch.tensor([*values, self._takes_one_score], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        version, *values = state.tolist()
        if version not in (1, STATE_VERSION) or state.dtype != torch.float64:
            raise ValueError(
                f"The saved BalancedHead has version {version:g} in {state.dtype}, and this package reads up to "
                f"version {STATE_VERSION} in float64. Upgrade the package, or save it again without casting."
            )
        self.opinion_blend, self.refit_blend, is_probabilities, self.decision_threshold = values[:4]
        self._takes_one_score = any(values[4:])
        self.input_type = "probabilities" if is_probabilities else "logits"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        for name, buffer in list(self.named_buffers()):  # their sizes come from the data
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BalancedHead":
        return super()._apply(without_casting(fn), recurse)


ABSENT_GROUP = "The head was fitted without any row of {}, so it may make that group worse. Add rows of it."
FITTED_ROWS = (
    "These rows fitted the head, so a certificate from them would not hold. Certify on fresh rows, such as those of "
    "`trainer.test`."
)


class LabelHeads(nn.ModuleList):
    """With several labels, a `BalancedHead` for each, in the labels' order. It is used like one head, on ``[N, L]``."""

    @property
    def helps(self) -> bool:
        return any(head.helps for head in heads_of(self))

    def rules(self, refit: bool) -> list[Rule]:
        """Each label's rule. They share one copy of all the heads."""
        module = without_rows(self)
        return [replace(head.rule(refit, at), module=module) for at, head in enumerate(heads_of(self))]

    def confidence(self, features: Tensor, preds: Tensor) -> Tensor:
        """``[N, L]``: each label's second opinion."""
        return torch.stack([head.confidence(features, preds[:, at]) for at, head in enumerate(heads_of(self))], 1)

    def forward(self, features: Tensor, preds: Tensor) -> Tensor:
        """``[N, L]``: each label's refitted logit."""
        return torch.stack([log_odds(head(features, preds[:, at])) for at, head in enumerate(self)], 1)


def heads_of(head: BalancedHead | LabelHeads) -> list[BalancedHead]:
    return [each for each in head.modules() if isinstance(each, BalancedHead)]


def without_rows(head: BalancedHead | LabelHeads) -> BalancedHead | LabelHeads:
    """Copy the head to the CPU, without the signatures and scores of the rows that fitted it."""
    replacements: dict[int, Any] = {}
    for each in heads_of(head):
        replacements[id(each.fitted_rows)] = torch.empty(0, dtype=torch.float32)
        replacements[id(each.out_of_fold)] = None
    with torch.inference_mode(False):
        return copy.deepcopy(head, replacements).cpu()


def _notes_on(cells: Cells, has_groups: bool) -> tuple[str, ...]:
    notes = []
    if cells.pooled and has_groups:
        notes.append(
            f"{cells.pooled:,} cell(s) of a group and a class, with under {MIN_ROWS} rows, were pooled by class."
        )
    unjudged = int((~cells.is_judged).sum())
    if unjudged:
        notes.append(
            f"{unjudged:,} class(es) or pools have under {MIN_ROWS} rows, so the head was not checked on them."
        )
    return tuple(notes)


def _row_mass(target: Tensor, members: Tensor, group_weights: Any, sample_weight: Tensor | None) -> Tensor:
    """``[N]``: the share of the population that each row stands for, up to a factor."""
    mass = torch.ones_like(target, dtype=torch.float32)
    if sample_weight is not None:
        inputs.check_column("sample_weight", sample_weight, target, "target")
        mass = sample_weight.float()
    if group_weights is None:
        return mass
    if (members.sum(1) != 1).any():
        raise ValueError("`group_weights` needs every row to be in exactly one group. Leave `group_weights` out.")
    weights = options.check_per_group("group_weights", group_weights, max(len(group_weights), members.shape[1]))
    group = members.byte().argmax(1)
    return mass.new_tensor(weights)[group] / members.sum(0)[group]


def _check_rows(
    features: Any, preds: Any, target: Any, groups: Any, names: Any, input_type: str, decision_threshold: float
) -> Tensor:
    """Raise on rows that cannot be fitted, and return their boolean ``[N, G]`` membership. G is 0 without groups."""
    inputs.check_tensor("features", features)
    inputs.check_tensor("target", target)
    ids = torch.zeros_like(target, dtype=torch.int64) if groups is None else groups
    inputs.check_tensor("groups", ids)
    if not ids.numel():
        raise ValueError("There are no rows to fit the head on.")
    size = ids.shape[1] if ids.ndim == 2 else max(int(ids.long().max()) + 1, len(names or ()), 1)
    encoding = check_encoding(size, input_type, None, decision_threshold)
    rank_rows(encode_rows(encoding, preds, target, ids), encoding)
    if features.ndim != 2 or len(features) != len(preds) or not features.shape[1]:
        raise ValueError(f"`features` must have shape [{len(preds)}, D], a row each, got {list(features.shape)}.")
    inputs.check_column("features", features[:, 0], preds)
    bad = int((~features.isfinite()).any(1).sum())
    if bad:
        raise ValueError(f"`features` has {bad} row(s) with NaN or infinite values. Check the model for divergence.")
    if groups is None:
        return ids.new_zeros((len(ids), 0), dtype=torch.bool)
    members = groups if groups.ndim == 2 else nn.functional.one_hot(groups.long(), size).bool()
    for name, rows in zip(options.check_group_names(names, size), members.sum(0).tolist(), strict=True):
        if not rows and (names is not None or groups.ndim == 2):  # without names, ids need not be consecutive
            warn(ABSENT_GROUP.format(name))
        if 0 < rows < MIN_ROWS:
            raise ValueError(
                f"{name} has only {rows} row(s), too few to fit and check the head: each group needs {MIN_ROWS}. "
                "Add rows, merge it with another group, or leave it out with Groups(min_rows=...)."
            )
    if not members.any():
        raise ValueError("`groups` puts no row in any group, so there is nothing to balance.")
    return members
