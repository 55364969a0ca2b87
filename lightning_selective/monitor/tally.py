"""One evaluation: `Predictions` go in, and a `Report` comes out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture.errors import EXPLICIT_GROUPS, UNTRACED
from lightning_selective.decisions.rule import Confidence, Rule
from lightning_selective.functional import inputs, rates
from lightning_selective.functional.counting import Counts, count
from lightning_selective.functional.curves import curves_from_counts
from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.options import MAX_TABLE_CELLS, InputType
from lightning_selective.functional.ranking import ExactRows, Ranking
from lightning_selective.functional.rows import Encoding, Rows, encode_rows
from lightning_selective.functional.tensors import to_host
from lightning_selective.groups import Groups
from lightning_selective.monitor.buffer import Buffer
from lightning_selective.monitor.peers import Peers
from lightning_selective.monitor.stores import BinnedStore, ExactStore
from lightning_selective.predictions import LEFT_OUT, Predictions
from lightning_selective.report import Report
from lightning_selective.result import HeldOut
from lightning_selective.task import Task


class Kind(NamedTuple):
    """What all the batches of an evaluation must have in common."""

    classes: int = 2
    input_type: InputType = "logits"
    confidence: Confidence = "softmax_response"
    has_positives: bool = True


class Tally:
    """Nothing waits for the device before `check` or `finish`. ``cluster`` names the batches' own ``clusters``."""

    def __init__(self, task: Task, peers: Peers | None = None, cluster: str | None = None) -> None:
        self._cluster = getattr(task.scheme, "cluster", None) if cluster is None else cluster
        self.task, self.peers = task, peers or Peers()
        self._size, device = len(task.scheme.names), self.peers.device
        self._buffer = Buffer()
        self._stores = [(ExactStore if task.exact else BinnedStore)(self._size, device) for _ in task.labels or [0]]
        self._kind: Kind | None = None
        self._failure: str | None = None
        self._notes = torch.zeros(1 + 2 * len(task.scheme.keys), dtype=torch.int64, device=device)
        """The untraced rows, then each key's missing values, then its bad ones."""
        self._outcomes: Tensor | None = None
        self._targets: list[Tensor] = []
        """These two are kept only with more than two classes. With two, the rows' cells say it all."""

    def add(self, batch: Predictions) -> None:
        for rows in self._buffer.add(batch._replace(features=None)):
            self._encode(rows)

    def flush(self) -> None:
        for rows in self._buffer.empty():
            self._encode(rows)

    def fail(self, reason: str) -> None:
        """Some rows were lost, so the report will hold only NaN."""
        self._failure = self._failure or reason

    def check(self) -> None:
        """Raise if a group or a target so far is bad. NaN scores are the model's own affair."""
        self.flush()
        slots = torch.stack([store.slots() for store in self._stores]).sum(0).tolist()
        slots[inputs.BAD_PREDS] = 0
        self._raise_on_faults(slots, self._notes.tolist(), self._kind or Kind())

    # Encoding

    def _encode(self, rows: Predictions) -> None:
        task = self.task
        is_decided = rows.classes is not None
        own: Confidence = "softmax_response" if rows.confidence is None else "own"
        kind = Kind(rows.num_classes, rows.input_type, own, rows.num_classes == 2 and not is_decided)
        if self._kind is not None and kind[:2] != self._kind[:2]:
            raise ValueError(f"A batch has {kind.classes} classes as {kind.input_type}, unlike earlier ones.")
        self._kind = kind
        label = rows.labels()
        if (label.ndim == 2) != (task.labels is not None):
            raise ValueError(f"The target has shape {list(label.shape)}, which does not fit labels={task.labels}.")
        counts = (label != LEFT_OUT).reshape(len(label), len(self._stores)).any(1)
        if rows.untraced is not None:
            self._notes[0] += (rows.untraced & counts).sum().to(self._notes.device)
        assigned = None
        for column, (store, threshold) in enumerate(zip(self._stores, task.decision_thresholds, strict=True)):
            own_label = label if label.ndim == 1 else label[:, column]
            if assigned is None or task.scheme.is_crossed:
                assigned = task.scheme.assign(rows.groups, own_label, kind.classes)
            clusters = rows.clusters if assigned.clusters is None else assigned.clusters
            encoding = Encoding(self._size, rows.input_type, LEFT_OUT, threshold)
            store.add(self._rows(encoding, rows, column, own_label, assigned.groups, clusters if task.exact else None))
        assert assigned is not None
        if assigned.missing is not None and assigned.unlisted is not None:
            found = torch.cat([assigned.missing, assigned.unlisted], 1) & counts[:, None]
            self._notes[1:] += found.sum(0).to(self._notes.device)
        if not kind.has_positives:
            self._count_classes(rows, label, assigned.groups, kind.classes)

    def _rows(
        self, encoding: Encoding, rows: Predictions, column: int, label: Tensor, groups: Tensor, clusters: Tensor | None
    ) -> Rows:
        preds, confidence = rows.preds, rows.confidence
        if rows.target.ndim == 2:
            preds = preds[:, column]
            confidence = confidence if confidence is None or confidence.ndim == 1 else confidence[:, column]
        if rows.classes is not None:  # only right or wrong is known: as a logit for a target of 0
            preds, label = (preds != label).float() - 0.5, label.clamp_max(0)
        encoded = encode_rows(encoding, preds, label, groups, confidence, clusters)
        if isinstance(self.task.scheme, Groups) and not self.task.scheme.overlaps:
            return encoded._replace(members=None)
        if encoded.members is not None and not self.task.exact:
            raise ValueError("exact=False cannot count overlapping groups. Give ids, or use exact=True.")
        return encoded

    def _count_classes(self, rows: Predictions, label: Tensor, groups: Tensor, classes: int) -> None:
        size = self._attributes(classes)
        if self.task.scheme.is_crossed:
            groups = groups % size if groups.ndim == 1 else groups.unflatten(1, (classes, size)).any(1)
        encoding = Encoding(size, rows.input_type, LEFT_OUT)
        if rows.classes is None:
            self._outcomes = rates.count_outcomes(self._outcomes, rows.preds, label, groups, encoding)
        elif size * classes <= MAX_TABLE_CELLS:
            scores = torch.zeros_like(label, dtype=torch.float32)
            self._outcomes = rates.count_decisions(self._outcomes, rows.preds, scores, label, groups, classes, encoding)
        if self.task.exact:
            self._targets.append(label.int())

    def _attributes(self, classes: int) -> int:
        """The classic criteria are about the attribute, not about (label, attribute) pairs."""
        return max(1, self._size // classes) if self.task.scheme.is_crossed else self._size

    # The end

    def finish(self, source: str = "", doubts: Sequence[str] = ()) -> Report:
        """Combine the processes, and bring the counts to the host in one transfer. ``source`` says what was read."""
        try:
            self.flush()
        except (ValueError, TypeError) as error:
            self.fail(str(error))
        kind, failure, source, doubts = self._agree(source, doubts)
        task, peers = self.task, self.peers
        if failure is not None:
            return Report.blank(task, Rule(kind.classes), source, doubts, failure)

        rankings = [store.ranking(peers, clusters_are_rows=self._cluster is None) for store in self._stores]
        outcomes, target = self._classes_of_all(kind)
        counted = [count(ranking, task.coverages, task.group_weights) for ranking in rankings]
        notes, outcomes, *fields = to_host(
            [peers.add_up(self._notes), outcomes, *(part for each in counted for part in each)]
        )
        width = len(Counts._fields)
        counted = [Counts(*fields[start : start + width]) for start in range(0, len(fields), width)]
        try:
            self._raise_on_faults(torch.stack([each.slots for each in counted]).sum(0).tolist(), notes.tolist(), kind)
            reports = [
                self._report(column, kind, ranking, counts, outcomes, target)
                for column, (ranking, counts) in enumerate(zip(rankings, counted, strict=True))
            ]
        except BadValuesError as error:
            return Report.blank(task, Rule(kind.classes), source, doubts, str(error))
        reading = self._describe(source, counted, notes.tolist(), rankings[0])
        for report in reports:
            report.reading, report.doubts = reading, doubts
        return reports[0] if task.labels is None else Report.over(dict(zip(task.labels, reports, strict=True)))

    def _agree(self, source: str, doubts: Sequence[str]) -> tuple[Kind, str | None, str, tuple[str, ...]]:
        """What a process without rows, or without the bad batch, has to learn from the others."""
        kinds, failures, sources, all_doubts = zip(
            *self.peers.exchange((self._kind, self._failure, source, tuple(doubts))), strict=True
        )
        known = [kind for kind in kinds if kind is not None] or [Kind()]
        failure = next(filter(None, failures), None)
        if len({kind[:2] for kind in known}) > 1:
            failure = f"The processes have different numbers of classes: {[kind.classes for kind in known]}."
        return known[0], failure, max(sources, key=len), tuple(dict.fromkeys(sum(all_doubts, ())))

    def _classes_of_all(self, kind: Kind) -> tuple[Tensor, Tensor | None]:
        empty = self._notes.new_zeros(0)
        if kind.has_positives:
            return empty, None
        size = rates.outcome_size(self._attributes(kind.classes), kind.classes)
        outcomes = self._outcomes
        if self.peers.size > 1:
            outcomes = self.peers.add_up(empty.new_zeros(size) if outcomes is None else outcomes)
        targets = torch.cat(self.peers.gather(torch.cat(self._targets or [empty.int()])))
        return empty if outcomes is None else outcomes, targets if len(targets) else None

    def _raise_on_faults(self, slots: list[int], notes: list[int], kind: Kind) -> None:
        scheme = self.task.scheme
        if notes[0]:
            raise BadValuesError(f"{UNTRACED.format(notes[0])}. {EXPLICIT_GROUPS}")
        for key, rows in zip(scheme.keys, notes[1 + len(scheme.keys) :], strict=True):
            if rows:
                raise BadValuesError(scheme.unlisted_message(key, rows))
        inputs.raise_on_faults(slots, self._size, kind.input_type)

    def _report(
        self, column: int, kind: Kind, ranking: Ranking, counts: Counts, outcomes: Tensor, target: Tensor | None
    ) -> Report:
        task, size = self.task, self._attributes(kind.classes)
        curves = curves_from_counts(
            counts, task.coverages, task.group_weights, binary=kind.has_positives, min_rows=task.scheme.min_rows
        )
        if kind.has_positives:
            table = rates.binary_outcomes(counts.total[:-1].view(-1, size, 2, 2).sum(0))
        else:
            table = rates.split_outcomes(outcomes, size)[0] if len(outcomes) else outcomes.new_zeros(size, 2, 4)
        predicted = table[:, :, 2:].sum((0, 2)) if kind.has_positives or len(outcomes) else None
        if task.scheme.min_rows > 1:
            table = table * (table[:, :, :2].sum((1, 2), keepdim=True) >= task.scheme.min_rows)
        rule = Rule(
            classes=kind.classes,
            input_type=kind.input_type,
            decision_threshold=task.decision_thresholds[column],
            confidence=kind.confidence,
            column=None if task.labels is None else column,
        )
        return Report(
            task=task,
            curves=curves,
            criteria=rates.fairness_gaps(rates.rates_from_table(table)),
            rule=rule,
            predicted=predicted,
            held_out=HeldOut(ranking.rows, target) if isinstance(ranking, ExactRows) else None,
        )

    def _describe(self, source: str, counted: list[Counts], notes: list[int], ranking: Ranking) -> str:
        rows = sum(int(each.total[-1].sum()) for each in counted)
        left_out = sum(int(each.slots[inputs.IGNORED]) for each in counted) if rows else 0
        unit = "rows" if self.task.labels is None else f"entries of {len(counted)} labels"
        parts = [source, f"{rows:,} {unit} counted, {left_out:,} left out"]
        if missing := [
            f"{count:,} without {key!r}" for key, count in zip(self.task.scheme.keys, notes[1:], strict=False) if count
        ]:
            parts.append(", ".join(missing))
        if isinstance(ranking, ExactRows) and ranking.rows.clusters is not None:
            parts.append(f"clustered by {'batch row' if self._cluster is None else repr(self._cluster)}")
        return f"Read {'; '.join(filter(None, parts))}."
