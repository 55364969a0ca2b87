"""One label's rule in a `SelectiveModel`: made from a certificate, or read from a saved state of any version."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.decisions.certify import Certificate
from lightning_selective.decisions.head import BalancedHead, LabelHeads, heads_of
from lightning_selective.decisions.rule import Confidence, Rule
from lightning_selective.decisions.triage import Triage
from lightning_selective.functional import options


class Gate(NamedTuple):
    rule: Rule
    threshold: float
    band: tuple[float, float] | None = None
    """`Triage.cuts`, which then decide in place of the threshold."""
    claim: str = ""


def gate_of(given: Any, label: str | None, heads: BalancedHead | LabelHeads | None) -> Gate:
    """``label`` is the key under which it was given, if it came in a dict."""
    is_proved = isinstance(given, Certificate | Triage)
    rule = (given.rule if is_proved else None) or Rule(classes=0)  # 0 stands for any number
    if label is not None and (rule.column is None or given.label not in (None, label)):
        raise ValueError(f"The rule under {label!r} must come from a report with `labels`, and from label={label!r}.")
    if heads is not None and isinstance(heads, LabelHeads) != (rule.column is not None):
        raise ValueError("With several labels, pass their certificates as `threshold`, and `callback.head` as `head`.")
    head = None if heads is None else heads_of(heads)[rule.column or 0]
    if not is_proved:
        return Gate(head.rule(False) if head else rule, options.check_float("threshold", given, "[-inf, inf]"))

    if not given.certified:
        raise ValueError(f"`threshold` is a certificate that failed. {given.message}")
    if getattr(given, "own_confidence", False):
        raise ValueError(
            "`threshold` was certified for your own confidence, which SelectiveModel cannot compute. Abstain with "
            "`confidence < certificate.threshold` instead. For a BalancedHead, use `head.certify`."
        )
    if rule.head is not None and (head is None or head.rule(refit=True).head != rule.head):
        raise ValueError("`threshold` was certified with a BalancedHead. Pass that same head as `head`.")
    if rule.head is None and head is not None and head.helps and label is None:
        raise ValueError("`threshold` was certified without this head. Use `report.second_opinion.certify(...)`.")
    claim = " ".join([given.message, *given.cautions])
    return Gate(rule, 0.0, given.cuts, claim) if isinstance(given, Triage) else Gate(rule, given.threshold, None, claim)


def read_gates(state: Tensor, newest: int) -> dict[str, Any]:
    """The fields that `SelectiveModel.get_extra_state` writes."""
    version, *values = state.tolist()
    if version not in range(1, newest + 1) or len(values) < (2 if version == 1 else 6) or state.dtype != torch.float64:
        raise ValueError(
            f"The saved SelectiveModel has version {version:g} with {len(state)} values in {state.dtype}, which this "
            "package cannot read. Upgrade the package, or save it again without casting."
        )
    if version < 3:
        return _from_numbers([*values, 0.5, 0, -1, 0] if version == 1 else values)
    saved = json.loads(bytes(map(int, values)))
    gates = [
        Gate(Rule(**each["rule"]), each["threshold"], each["band"] and tuple(each["band"]), each["claim"])
        for each in saved["gates"]
    ]
    return {**saved, "gates": gates}


def _from_numbers(values: list[float]) -> dict[str, Any]:
    threshold, is_probabilities, decision_threshold, classes, column, use, *layer = values
    input_type: options.InputType = "probabilities" if is_probabilities else "logits"
    confidence: Confidence = "second_opinion" if use == 1 else "softmax_response"
    rule = Rule(
        int(classes),
        input_type,
        decision_threshold,
        confidence,
        None if column < 0 else int(column),
        0 if use else None,
    )
    layers = [bytes(map(int, layer)).decode()]
    return {"gates": [Gate(rule, threshold)], "labels": None, "layers": layers, "heads": None, "input_type": input_type}
