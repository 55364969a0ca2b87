"""Finding each row's group."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_selective.callback import loaders
from lightning_selective.callback.errors import WiringError
from lightning_selective.callback.order import collate_reorders
from lightning_selective.functional import options
from lightning_selective.functional.inputs import bad_groups_message, outside
from lightning_selective.functional.tensors import constant
from lightning_selective.training.sampler import GroupBalancedSampler, group_values

_WHOLE_DATASET_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    GroupBalancedSampler,
    data.DistributedSampler,
)


def describe_batch(batch: Any) -> str:
    def item(value: Any) -> str:
        return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__

    kind = type(batch).__name__
    if isinstance(batch, Mapping):
        return f"a {kind} with the keys {list(batch)}"
    if dataclasses.is_dataclass(batch):
        return f"a {kind} with the fields {[field.name for field in dataclasses.fields(batch)]}"
    if isinstance(batch, tuple | list):
        return f"a {kind} of {len(batch)} ({', '.join(map(item, batch[:6]))})"
    return item(batch)


def _look_up(container: Any, key: int | str) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    if isinstance(key, int):
        return (
            container[key] if isinstance(container, tuple | list) and -len(container) <= key < len(container) else None
        )
    value = getattr(container, key, None)
    return None if callable(value) else value


class GroupSource:
    """Turns whatever the user has (a batch entry, a function, a column beside the dataset) into ids."""

    def __init__(
        self,
        num_groups: int,
        group_names: Sequence[str] | None,
        group_key: int | str,
        group_fn: Callable[[Any], Any] | None,
        dataset_groups: Mapping[str, Any] | None,
        cross_with_label: bool,
    ) -> None:
        if isinstance(group_key, bool) or not isinstance(group_key, int | str):
            raise TypeError(
                f"`group_key` must be a position or a key, got {group_key!r}. For a function, use `group_fn`."
            )
        if group_fn is not None and not callable(group_fn):
            raise TypeError(f"`group_fn` must be a function of the batch, got {group_fn!r}.")
        self.num_groups, self.key, self.fn = num_groups, group_key, group_fn
        self.cross = options.check_bool("cross_with_label", cross_with_label)
        given = 0 if group_names is None else len(group_names)
        self._attributes = None
        if self.cross and 0 < given < num_groups and num_groups % given == 0:
            self._attributes = options.check_group_names(group_names, given)
            self.names = tuple(f"{label}/{name}" for label in range(num_groups // given) for name in self._attributes)
        else:
            self.names = options.check_group_names(group_names, num_groups)
        listed = self._attributes or (self.names if given and not self.cross else ())
        self._ids = {name: index for index, name in enumerate(listed)}
        self._columns = self._check_columns(dataset_groups)

    def _check_columns(self, dataset_groups: Any) -> dict[str, list[Tensor]]:
        if dataset_groups is None:
            return {}
        if not isinstance(dataset_groups, Mapping):
            raise TypeError(
                f'`dataset_groups` must be a dict like {{"val": ids}}, got a {type(dataset_groups).__name__}.'
            )
        columns: dict[str, list[Tensor]] = {}
        for stage, given in dataset_groups.items():
            options.check_choice("each key of dataset_groups", stage, ("train", "val", "test"))
            several = isinstance(given, list | tuple) and len(given) > 0 and np.ndim(given[0]) > 0
            for column in given if several else [given]:
                ids = self._to_ids(group_values(column, f'dataset_groups["{stage}"]'), strict=True)
                if bad := int(outside(ids, self.num_groups).sum()):
                    raise ValueError(f'In dataset_groups["{stage}"], {bad_groups_message(bad, self.num_groups)}')
                columns.setdefault(stage, []).append(ids)
        return columns

    @property
    def needs_indices(self) -> bool:
        return bool(self._columns)

    def uses_key(self, stage: str) -> bool:
        return self.fn is None and stage not in self._columns

    def _to_ids(self, values: Any, strict: bool) -> Tensor:
        """Unless ``strict``, a missing or unknown group becomes −1, which the metrics report with its count."""
        if not isinstance(values, Tensor):
            items = values.tolist() if hasattr(values, "tolist") else list(values)
            if not any(item is None or isinstance(item, str) for item in items):
                values = torch.as_tensor(items)
            else:
                if strict and (unknown := [item for item in items if item not in self._ids]):
                    what = "the attribute's values" if self.cross else "every group"
                    raise WiringError(
                        f"{len(unknown)} row(s) have a group that is missing or not in `group_names`, such as "
                        f"{unknown[0]!r}. List {what} in `group_names` (now {list(self._ids)})."
                    )
                return constant([self._ids.get(item, -1) for item in items], torch.int64, torch.device("cpu"))
        if values.is_floating_point():
            # Half precision, to which Lightning casts float batch entries, has no odd integers beyond 256 or 2048.
            if self.num_groups * torch.finfo(values.dtype).eps > 2:
                raise WiringError(
                    f"The groups are {values.dtype}, which cannot hold all their ids. Make them integers."
                )
            values = values.masked_fill(outside(values, self.num_groups), -1)
        return values.long().squeeze(1) if values.ndim == 2 else torch.atleast_1d(values.long())

    def before_step(self, stage: str, batch: Any, stage_loaders: list[Any], index: int, strict: bool) -> Tensor | None:
        """The batch's ids, read before the step can change the batch. None if only the step's result can have them."""
        if stage in self._columns:
            return self._column(stage, stage_loaders, index)[loaders.latest_rows(stage_loaders[index])]
        return self._from_batch(batch, strict)

    def _from_batch(self, batch: Any, strict: bool) -> Tensor | None:
        values = _look_up(batch, self.key) if self.fn is None else self.fn(batch)
        return None if values is None else self._to_ids(values, strict)

    def from_outputs(self, outputs: Any, strict: bool) -> Tensor | None:
        values = outputs.get(self.key) if isinstance(outputs, Mapping) else None
        return None if values is None else self._to_ids(values, strict)

    def not_found(self, stage: str, batch: Any) -> WiringError:
        asked = "`group_fn` returned None" if self.fn else f"group_key={self.key!r} is not in the batch"
        return WiringError(
            f"SelectiveCallback found no groups for the {stage} stage: {asked}, and the batch is "
            f"{describe_batch(batch)}. "
            "Pass group_key=<position or key in the batch>, or group_fn=lambda batch: ..., or, if batches hold no "
            f'group, dataset_groups={{"{stage}": ids}} with one id per row of the dataset.'
        )

    def _column(self, stage: str, stage_loaders: list[Any], index: int) -> Tensor:
        columns, loader, name = self._columns[stage], stage_loaders[index], f'dataset_groups["{stage}"]'
        if len(columns) != len(stage_loaders):
            raise WiringError(
                f"{name} has {len(columns)} column(s) for {len(stage_loaders)} loader(s). Give a list with one column "
                "per evaluation loader. With combined loaders, put the groups in the batch."
            )
        if reason := loaders.why_untrackable(loader):
            raise WiringError(f"{name} cannot follow this loader: {reason}. Put the groups in the batch instead.")
        if len(columns[index]) != len(loader.dataset):
            hint = " For a Subset, pass ids[subset.indices]." if isinstance(loader.dataset, data.Subset) else ""
            raise WiringError(f"{name} has {len(columns[index])} rows but the dataset has {len(loader.dataset)}.{hint}")
        if not loader.batch_sampler.keeps_order and collate_reorders(loader):
            raise WiringError(
                f"{name} cannot follow this loader: its collate_fn reorders rows. Put the groups in the batch."
            )
        loader.batch_sampler.keeps_order = True
        return columns[index]

    def finish(self, ids: Tensor, target: Tensor, classes: int) -> Tensor:
        """One group per row of ``target``, on its device, crossed with the label if that was asked for."""
        if ids.shape != target.shape:
            raise WiringError(
                f"SelectiveCallback found groups of shape {list(ids.shape)} for {target.shape[0]} predictions. "
                "It needs one group per prediction: check `group_key`, or expand the groups with `group_fn`."
            )
        ids = ids.to(target.device, non_blocking=ids.device.type == "cpu")
        if not self.cross:
            return ids
        attributes = self.num_groups // classes
        if self.num_groups % classes or (self._attributes and len(self._attributes) != attributes):
            raise WiringError(
                f"With cross_with_label=True, `num_groups` must be the {classes} classes times the number of attribute "
                f"values, but it is {self.num_groups}."
            )
        label = (target > 0.5 if target.is_floating_point() else target).long()  # binary targets may be smoothed
        return (label.clamp(0, classes - 1) * attributes + ids).masked_fill(outside(ids, attributes), -1)

    def count_training_rows(self, stage_loaders: list[Any]) -> Tensor:
        """The rows of each group in the training set, however its sampler weights them."""
        loader, sampler = stage_loaders[0], loaders.sampler_of(stage_loaders[0])
        if type(sampler).__name__ == "DistributedSamplerWrapper":
            sampler = sampler.dataset._sampler
        reason = loaders.why_untrackable(loader)
        if self.cross:
            reason = "they depend on the labels"
        elif not reason and not isinstance(sampler, (*_WHOLE_DATASET_SAMPLERS, data.SubsetRandomSampler)):
            reason = f"it is not known which rows a {type(sampler).__name__} uses"
        if reason is None:
            rows = [int(row) for row in getattr(sampler, "indices", range(len(loader.dataset)))]
            ids = (
                self._column("train", stage_loaders, 0)[rows] if "train" in self._columns else self._read(loader, rows)
            )
            if ids is not None:
                if bad := int(outside(ids, self.num_groups).sum()):
                    raise WiringError(f"In the training set, {bad_groups_message(bad, self.num_groups)}")
                return torch.bincount(ids, minlength=self.num_groups)
            reason = "the loader's own batches do not hold them"
        raise WiringError(
            f"The DRO `adjustment` needs the size of each group, and SelectiveCallback cannot count the groups: "
            f"{reason}. Pass GroupDRO(..., group_counts=[...])."
        )

    def _read(self, loader: Any, rows: list[int]) -> Tensor | None:
        reader = data.DataLoader(
            loader.dataset,
            batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", 64),
            sampler=rows,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
        )
        found = []
        for batch in reader:
            if (ids := self._from_batch(batch, strict=True)) is None:
                return None
            found.append(ids.cpu().clone())
        return torch.cat(found)
