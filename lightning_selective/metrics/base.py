"""What all the metrics share, including their departures from torchmetrics' defaults."""

import functools
import hashlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_selective import migrations
from lightning_selective.errors import warn
from lightning_selective.functional import inputs, options, scores
from lightning_selective.functional.options import InputType
from lightning_selective.functional.tensors import from_json_bytes, pack, to_json_bytes, unpack, without_casting

STATE_VERSION = 3


def _digest(*values: Any) -> list[int]:
    return list(hashlib.sha256(repr(values).encode()).digest()[:16])


class GroupMetric(Metric):
    is_differentiable = False
    full_state_update = False
    plot_lower_bound: float | None = 0.0
    plot_upper_bound: float | None = 1.0
    options_digest: Tensor
    _tables: tuple[str, ...] = ("surveys",)
    """The states that are lists of counts to be added up. A list lets the first batch decide their size."""
    surveys: list[Tensor]
    _survey_so_far: Tensor | None = None
    """During ``forward``, which sets the state aside: that of the earlier batches."""

    def __init__(
        self,
        num_groups: int,
        input_type: InputType | None,
        ignore_index: int | None,
        validate_args: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        options.check_input_type(input_type)
        self.num_groups, self.input_type = num_groups, input_type
        self.ignore_index = options.check_ignore_index(ignore_index)
        self.validate_args = options.check_bool("validate_args", validate_args)
        # A MetricCollection lets metrics share a state if theirs are equal after one batch. This state differs whenever
        # an option does that could make them differ later. It comes first, as torchmetrics 1.3 compares no other.
        digest = _digest(self.num_groups, self.input_type, self.ignore_index, self._state_options())
        self.add_state("options_digest", torch.tensor(digest), dist_reduce_fx="max")
        self.add_state("state_version", torch.tensor(STATE_VERSION), dist_reduce_fx="max")
        self.add_state("surveys", [], dist_reduce_fx="cat")

    def _state_options(self) -> tuple[Any, ...]:
        """The metric's own options that decide what its state means."""
        raise NotImplementedError

    def _class_ids(self, preds: Tensor, target: Tensor, cut: float) -> Tensor:
        """A batch's target as integers. What the batch shows about its scores is added to the state."""
        ids = scores.class_ids(target, inputs.num_classes(preds), self.ignore_index)
        self._add_survey(preds, target, ids, self.ignore_index, self.input_type is None, cut)
        return ids

    def _add_survey(
        self, preds: Tensor, target: Tensor, ids: Tensor, ignore_index: int | None, is_untyped: bool, cut: float
    ) -> None:
        if is_untyped and self.surveys and self.surveys[0].is_cpu:  # where looking costs no wait
            is_untyped = not scores.Survey(*self.surveys[0].tolist()).logits
        if is_untyped or target.is_floating_point():
            add_table(self.surveys, scores.survey(preds, target, ids, ignore_index, is_untyped, cut))

    def _survey(self) -> scores.Survey:
        earlier = [] if self._survey_so_far is None else [self._survey_so_far]
        counts = total_of([*self.surveys, *earlier])
        found = scores.Survey() if counts is None or counts.is_meta else scores.Survey(*counts.tolist())
        # Untyped rows that were merged into a metric of logits are logits too.
        return found._replace(untyped=0) if self.input_type == "logits" else found

    def _has_result(self, slots: Tensor) -> bool:
        """Raise on bad values. False, with a warning, if the scores may have been misread."""
        if self.validate_args:
            inputs.raise_on_faults(slots.tolist(), self.num_groups, self.input_type or "logits")
        found = self._survey()
        if found.is_ambiguous:
            warn(f"{type(self).__name__} is NaN. {inputs.UNTYPED_SCORES}")
        elif found.soft:
            warn(scores.SOFT_TARGETS)
        return not found.is_ambiguous

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch and return the metric on that batch alone. Unlike ``update``, this waits for the device."""
        self._flush()
        self._survey_so_far = total_of(self.surveys)
        try:
            value = super().forward(*args, **kwargs)
        finally:
            self._survey_so_far = None
        for name in set(self._tables) & set(self._defaults):  # torchmetrics appends the batch's counts to the earlier
            counts = total_of(getattr(self, name))
            setattr(self, name, [] if counts is None else [counts])
        return value

    def _flush(self) -> None:
        """Bring any batches that were set aside into the stored form."""

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        self._flush()
        return super().state_dict(*args, **kwargs)

    @property
    def metric_state(self) -> dict[str, Any]:
        self._flush()
        return super().metric_state

    def _move_list_states_to_cpu(self) -> None:
        self._flush()
        super()._move_list_states_to_cpu()

    # States from elsewhere

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        """The one place where processes are merged. Each sends its states as bytes, with their types and shapes.

        torchmetrics' own way needs them to agree on those, and aborts when a process without rows cannot.
        """
        group = process_group or self.process_group
        gather = functools.partial(dist_sync_fn, group=group)
        own = [(name, piece) for name, state in self.metric_state.items() for piece in _as_list(state)]
        contents = [(name, str(piece.dtype).removeprefix("torch."), piece.shape) for name, piece in own]
        device = self.device
        if dist.is_initialized() and dist.get_backend(group) == "nccl" and device.type != "cuda":
            device = next((piece.device for _, piece in own if piece.is_cuda), torch.device("cuda"))
        all_contents = map(from_json_bytes, gather(to_json_bytes(contents).to(device)))
        all_bytes = gather(pack([piece for _, piece in own], device))
        merged: dict[str, list[Tensor]] = {name: [] for name in self._defaults}
        for contents, packed in zip(all_contents, all_bytes, strict=True):
            pieces = unpack(packed, [(getattr(torch, dtype), shape) for _, dtype, shape in contents])
            for (name, *_), piece in zip(contents, pieces, strict=True):
                merged[name].append(piece)
        for name, pieces in merged.items():
            reduce: Any = self._reductions[name]
            setattr(self, name, pieces if isinstance(self._defaults[name], list) else reduce(torch.stack(pieces)))

    def _checked_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Another metric's state: checked, in the present version, and sharing no memory with it."""
        version = int(state.get("state_version", 1))
        if version > STATE_VERSION:
            raise ValueError(
                f"The metric's state has version {version}, and this lightning-selective reads up to {STATE_VERSION}. "
                "Upgrade the package."
            )
        # How the rows were read does not change what their counts mean.
        kinds = ("logits", "probabilities", None)
        readings = [(kind, index) for kind in kinds for index in (None, -100, self.ignore_index)]
        fitting = [_digest(self.num_groups, *reading, self._state_options()) for reading in readings]
        if "options_digest" not in state or state["options_digest"].tolist() not in fitting:
            raise ValueError(
                f"That state does not fit this {type(self).__name__} of {self.num_groups} groups. Build both metrics "
                "with the same `num_groups`, `exact`, `ignore_index` and decision threshold."
            )
        state = {**state, **migrations.metric_state_changes(self, state)}
        state |= {name: self._defaults[name] for name in ("options_digest", "state_version")}

        def copied(value: Any) -> Any:
            return list(map(copied, value)) if isinstance(value, list) else value.to(self.device, copy=True)

        return {name: copied(state[name]) for name in self._defaults}

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the rows of another metric with the same options, or of its ``metric_state``."""
        state = incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        self._reduce_states(self._checked_state(state))
        self._computed = None
        self._update_count += 1

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        saved = {name: state_dict[prefix + name] for name in self._defaults if prefix + name in state_dict}
        if saved:
            state_dict.update({prefix + name: value for name, value in self._checked_state(saved).items()})
            self._computed = None
            self._update_count = max(self._update_count, 1)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.upgrade_metric(self)

    # torchmetrics' defaults that do not suit counts

    def reset(self) -> None:
        for name, default in self._defaults.items():
            if isinstance(default, list):
                setattr(self, name, [])  # torchmetrics would empty the old list, which `Running` still holds
        super().reset()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        return super()._apply(without_casting(fn), *args, **kwargs)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # The namespace hides the result from torchmetrics, which would squeeze tensors of one element to scalars.
        boxed = super()._wrap_compute(lambda: SimpleNamespace(value=compute()))

        @functools.wraps(compute)
        def unboxed() -> Any:
            result = boxed()
            if isinstance(result, SimpleNamespace):
                result = result.value
            if self.compute_with_cache:
                self._computed = result
            return result

        return unboxed

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result, a list of results over time, or by default the current one. Returns (figure, axes)."""
        return self._plot(val, ax)


def total_of(tables: list[Tensor], device: torch.device | None = None) -> Tensor | None:
    """The sum of a list state of counts, ready to be added to. None if it is empty."""
    if not tables:
        return None
    if len({table.shape for table in tables}) > 1:
        raise ValueError("`preds` had different numbers of classes in different batches. Call reset() in between.")
    tables = [table.to(device or tables[0].device) for table in tables]
    # A tensor that was made in inference mode, as in `trainer.validate`, cannot be added to outside it.
    is_writable = torch.is_inference_mode_enabled() or not tables[0].is_inference()
    return tables[0] if len(tables) == 1 and is_writable else torch.stack(tables).sum(0)


def add_table(tables: list[Tensor], counts: Tensor) -> None:
    """Add to a list state of counts. The list changes in place, as the members of a MetricCollection share it."""
    earlier = total_of(tables, counts.device)
    tables[:] = [counts if earlier is None else earlier + counts]


def _as_list(state: Tensor | list[Tensor]) -> list[Tensor]:
    return state if isinstance(state, list) else [state]
