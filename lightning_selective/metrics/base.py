"""What all the metrics share: their state, and their departures from torchmetrics' defaults.

Every state that grows is a list of tensors, which changes in place, as the members of a MetricCollection share it.
Merging two states joins their lists. A list holds pieces of rows, or tables of counts that are to be added up.
"""

import functools
import hashlib
import io
import itertools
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
from lightning_selective.functional import inputs, options, ranking
from lightning_selective.functional.rows import (
    NO_CLUSTER,
    SOFT_TARGETS,
    Encoding,
    Rows,
    Survey,
    class_ids,
    encode_rows,
    no_rows,
    survey,
)
from lightning_selective.functional.tensors import without_casting
from lightning_selective.metrics.predictions import layout_of

STATE_VERSION = 3
_FILLS = {"clusters": NO_CLUSTER, "table_rows": -1}  # for the pieces that lack a column which others have
_JOIN_EVERY = 128  # pieces; a tensor object costs as much memory as 60 rows, so small pieces are joined
_FULL_PIECE = 32_768  # rows; joining larger pieces again would make the cost of `update` grow


class GroupMetric(Metric):
    """The base of all the metrics. It reads batches, and merges, stores and loads states."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound: float | None = 0.0
    plot_upper_bound: float | None = 1.0
    decision_threshold = 0.5
    _needs_confidence = True
    surveys: list[Tensor]
    waiting: list[Tensor]
    """The ``preds``, ``target`` and ``groups`` of small batches that are not encoded yet, one batch after another."""
    _tables: tuple[str, ...] = ("surveys",)
    """The states that hold tables of counts. A list lets the first batch decide their size."""
    _lists: tuple[str, ...] = ("waiting",)
    """The other states that grow."""
    _earlier: dict[str, Any] | None = None
    """During ``forward``, the state of the earlier batches."""

    def __init__(
        self,
        num_groups: int,
        input_type: options.InputType | None,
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
        digest = self._digest(input_type, self.ignore_index, self._conditions())
        self.add_state("options_digest", torch.tensor(digest), "max")
        self.add_state("state_version", torch.tensor(STATE_VERSION), "max")
        for name in (*self._tables, *self._lists):
            self.add_state(name, [], "cat")

    def _digest(self, input_type: str | None, ignore_index: int | None, conditions: str) -> list[int]:
        """Stored states hold this hash, so the text that it is made of must stay as it is."""
        text = repr((self.num_groups, input_type, ignore_index, self._state_options())) + conditions
        return list(hashlib.sha256(text.encode()).digest()[:16])

    def _state_options(self) -> tuple[Any, ...]:
        """The metric's own options that decide what its state means."""
        raise NotImplementedError

    def _conditions(self) -> str:
        """What decides who is in a group, besides its name. The digests of earlier versions lack it."""
        return ""

    # Reading batches

    @property
    def _encoding(self) -> Encoding:
        threshold = self.decision_threshold
        return Encoding(self.num_groups, self.input_type, self.ignore_index, threshold, self._needs_confidence)

    def _add(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        """Add a checked batch. A small one waits for others, and a large one is encoded at once."""
        values = max(preds.numel(), groups.numel())
        if has_waited_enough(4, values):
            self._encode(preds, target, groups)
        else:
            self.waiting.extend((preds.detach().clone(), target.clone(), groups.clone()))
            if has_waited_enough(len(self.waiting) // 3, values):
                self._flush()

    def _flush(self) -> None:
        """Bring the batches that wait into the stored form."""
        batches = [self.waiting[start : start + 3] for start in range(0, len(self.waiting), 3)]
        self.waiting.clear()
        for _, alike in itertools.groupby(batches, lambda batch: list(map(layout_of, batch))):
            self._encode(*map(torch.cat, zip(*alike, strict=True)))

    def _encode(self, preds: Tensor, target: Tensor, groups: Tensor, *others: Any) -> None:
        """Add the rows of a checked batch to the state, and what it shows about its scores."""
        ids = class_ids(target, inputs.num_classes(preds), self.ignore_index)
        self._add_survey(self._encoding, preds, target, ids)
        self._store(encode_rows(self._encoding, preds, ids, groups, *others), groups)

    def _store(self, rows: Rows, groups: Tensor) -> None:
        raise NotImplementedError

    def _add_survey(self, encoding: Encoding, preds: Tensor, target: Tensor, ids: Tensor) -> None:
        has_seen_logits = any(counts.is_cpu and Survey(*counts.tolist()).logits for counts in self.surveys)
        if target.is_floating_point() or not (encoding.input_type or has_seen_logits):
            add_table(self.surveys, survey(encoding, preds, target, ids))

    def _survey(self) -> Survey:
        earlier = [] if self._earlier is None else self._earlier["surveys"]
        found = Survey(*total_of([torch.tensor(Survey()), *self.surveys, *earlier]).tolist())
        # Untyped rows that were merged into a metric of logits are logits too.
        return found._replace(untyped=0) if self.input_type == "logits" else found

    def _has_result(self, counts: Tensor) -> bool:
        """Raise if the slots of ``counts`` hold bad rows. False, with a warning, if the scores may be misread."""
        if self.validate_args:
            inputs.raise_on_faults(counts, self.num_groups, self.input_type)
        found = self._survey()
        if found.is_ambiguous:
            warn(f"{type(self).__name__} is NaN. {inputs.UNTYPED_SCORES}")
        elif found.soft:
            warn(SOFT_TARGETS)
        return not found.is_ambiguous

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch and return the metric on that batch alone. Unlike ``update``, this waits for the device."""
        if self._is_synced:
            return super().forward(*args, **kwargs)  # which raises
        # torchmetrics' own way would copy every stored row at each call, and lose them all if the batch raised.
        earlier = self._earlier = self.metric_state
        self._start_afresh()
        try:
            self.update(*args, **kwargs)
            with self.sync_context(self.dist_sync_fn, should_sync=self.dist_sync_on_step):
                self._forward_cache = type(self).compute(self)
        finally:
            self._earlier = None
            self._reduce_states(earlier)
        self._compact()
        return self._forward_cache

    # The state

    def _start_afresh(self) -> None:
        """Empty the state, but leave its old lists whole for whoever holds them."""
        for name, default in self._defaults.items():
            setattr(self, name, [] if isinstance(default, list) else default.clone())

    def reset(self) -> None:
        self._start_afresh()  # torchmetrics would empty the old lists, which its `Running` still holds
        super().reset()

    def _compact(self) -> None:
        """Keep the lists short."""
        for tables in (getattr(self, name) for name in self._tables):
            if tables:
                tables[:] = [total_of(tables)]

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        self._flush()
        return super().state_dict(*args, **kwargs)

    @property
    def metric_state(self) -> dict[str, Any]:
        self._flush()
        return super().metric_state

    # States from elsewhere

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        """The one place where processes are merged. Each sends its whole state as the bytes of a file.

        torchmetrics' own way needs them to agree on types and shapes, and aborts when a process without rows cannot.
        """
        group, device = process_group or self.process_group, self.device
        if dist.is_initialized() and dist.get_backend(group) == "nccl" and device.type != "cuda":
            pieces = (piece for state in self.metric_state.values() if isinstance(state, list) for piece in state)
            device = next((piece.device for piece in pieces if piece.is_cuda), torch.device("cuda"))
        file = io.BytesIO()
        torch.save(self.metric_state, file)
        sent = dist_sync_fn(torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(device), group=group)
        loaded = (torch.load(io.BytesIO(each.cpu().numpy()), self.device, weights_only=True) for each in sent)
        states = list(map(self._checked_state, loaded))
        self._start_afresh()
        for state in reversed(states):  # each goes before those that are merged already
            self._reduce_states(state)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        # Tables are added to in place, and torchmetrics' `Running` merges the same ones again at each `compute`.
        tables = {name: list(map(torch.clone, incoming_state[name])) for name in self._tables}
        super()._reduce_states(incoming_state | tables)

    def _checked_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Another metric's state: checked, in the present version, and sharing no memory with it."""
        version = int(state.get("state_version", 1))
        if version > STATE_VERSION:
            raise ValueError(
                f"The metric's state has version {version}, and this lightning-selective reads up to {STATE_VERSION}. "
                "Upgrade the package."
            )
        # How the rows were read does not change what their counts mean.
        readings = itertools.product(
            ("logits", "probabilities", None), (None, -100, self.ignore_index), ("", self._conditions())
        )
        fitting = [self._digest(*reading) for reading in readings]
        if "options_digest" not in state or state["options_digest"].tolist() not in fitting:
            raise ValueError(
                f"That state does not fit this {type(self).__name__} of {self.num_groups} groups. Build both metrics "
                "with the same `num_groups` or `Groups`, `exact`, `ignore_index` and decision threshold."
            )
        state = state | migrations.metric_state_changes(self, state)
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

    def __getstate__(self) -> dict[str, Any]:
        # A cached Report views the rows as another type, which torch.save refuses.
        return super().__getstate__() | {"_computed": None, "_forward_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.upgrade_metric(self)

    # torchmetrics' defaults that do not suit counts

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        return super()._apply(without_casting(fn), *args, **kwargs)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # The namespace hides the result from torchmetrics, which would squeeze tensors of one element to scalars.
        boxed = super()._wrap_compute(lambda: SimpleNamespace(value=compute()))
        return functools.wraps(compute)(lambda: boxed().value)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result, a list of results over time, or by default the current one. Returns (figure, axes)."""
        return self._plot(val, ax)


class RowStore(GroupMetric):
    """A metric that keeps every one of its `Rows` if it is ``exact``, and otherwise their counts in fixed bins."""

    exact: bool
    _columns: tuple[str, ...] = ("confidence_bits", "cells", "members", "clusters")
    """The states that hold the first fields of `Rows`, in pieces. A piece is empty where its rows lack that field."""
    confidence_bits: list[Tensor]
    """Confidences are stored as integers of the same size, so that no cast of a checkpoint can round them."""
    cells: list[Tensor]
    bins: list[Tensor]
    """Each table has a row for each label."""

    def _keep(self, rows: Rows, num_groups: int, labels: int = 1) -> None:
        if self.exact:
            absent = torch.empty(0, dtype=rows.cell.dtype, device=rows.cell.device)
            for name, column in zip(self._columns, rows._replace(confidence=_to_bits(rows.confidence)), strict=False):
                getattr(self, name).append(absent if column is None else column)
            self._join_small_pieces()
            return
        bins = self._bins(num_groups, labels, rows.cell.device)
        for label, own_bins in enumerate(bins):
            ranking.add_to_bins(own_bins, _of_label(rows, label))
        self.bins[:] = [bins]

    def _rankings(self, num_groups: int, labels: int = 1) -> list[ranking.Ranking]:
        """Each label's rows so far, in the form that curves are counted from."""
        if not self.exact:
            return list(map(ranking.rank_bins, self._bins(num_groups, labels, self.device)))
        rows = self._rows()
        return [ranking.Ranking(_of_label(rows, label), num_groups) for label in range(labels)]

    def _bins(self, num_groups: int, labels: int, device: torch.device) -> Tensor:
        return total_of(self.bins or [ranking.empty_bins(num_groups, device).repeat(labels, 1)], device)

    def _compact(self) -> None:
        super()._compact()
        self._join_small_pieces()

    def _join_small_pieces(self) -> None:
        start = len(self.cells) - 1
        if start % _JOIN_EVERY == _JOIN_EVERY - 2:
            while start and len(self.cells[start - 1]) < _FULL_PIECE:
                start -= 1
            self._join(start)

    def _join(self, start: int) -> None:
        """Replace the pieces from ``start`` on by one. Doing so a column at a time lowers the peak of memory."""
        sizes = list(map(len, self.cells[start:]))
        for name in self._columns:
            column = getattr(self, name)
            pieces = column[start:]
            like, fill = max(pieces, key=len), _FILLS.get(name, 0)
            if len(like):
                pieces = [
                    piece.to(like.device) if len(piece) else like.new_full((size, *like.shape[1:]), fill)
                    for piece, size in zip(pieces, sizes, strict=True)
                ]
            if name == "confidence_bits":  # floats of two widths can be joined, but not their bits
                column[start:] = [_to_bits(torch.cat(list(map(_from_bits, pieces))))]
            else:
                column[start:] = [torch.cat(pieces)]

    def _rows(self) -> Rows:
        """All the rows so far. They replace their pieces, so that they take their memory only once."""
        if not self.cells:
            return no_rows(self.device)
        if len(self.cells) > 1:
            self._join(0)
        bits, cell, *others = (getattr(self, name)[0] for name in self._columns)
        return Rows(_from_bits(bits), cell, *(column if len(column) else None for column in others))


def _to_bits(confidence: Tensor) -> Tensor:
    return confidence.view(torch.int64 if confidence.dtype == torch.float64 else torch.int32)


def _from_bits(bits: Tensor) -> Tensor:
    return bits.view(torch.float64 if bits.dtype == torch.int64 else torch.float32)


def _of_label(rows: Rows, column: int) -> Rows:
    """One label's rows, from rows that have a column for each label."""
    if rows.cell.ndim == 1:
        return rows
    members = rows.members if rows.members is None or rows.members.ndim == 2 else rows.members[:, column].contiguous()
    confidence, cell = rows.confidence[:, column].contiguous(), rows.cell[:, column].contiguous()
    return rows._replace(confidence=confidence, cell=cell, members=members)


def has_waited_enough(batches: int, values: int) -> bool:
    """Whether it is time to encode so many batches of so many values each.

    Small batches are encoded many at once, up to 256, since each operation has a fixed cost, most of all on a GPU.
    """
    return batches * max(values, 1024) >= 2**18


def total_of(tables: list[Tensor], device: torch.device | None = None) -> Tensor:
    """The sum of one or more tables of counts, on ``device`` or that of the first, and ready to be added to."""
    first, *others = (table.to(device or tables[0].device) for table in tables)
    if any(table.shape != first.shape for table in others):
        raise ValueError("`preds` has a number of classes unlike earlier batches. Call reset() in between.")
    if first.is_inference() and not torch.is_inference_mode_enabled():
        first = first.clone()  # it was made in inference mode, as in `trainer.validate`, and is read-only outside it
    return sum(others, first)


def add_table(tables: list[Tensor], counts: Tensor) -> None:
    tables[:] = [total_of([counts, *tables])]
