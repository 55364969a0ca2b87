"""Getting predictions and targets out of an evaluation step."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.callback import internals, isolation, losses
from lightning_selective.callback.errors import WiringError, no_logits
from lightning_selective.functional import mc_dropout_confidence
from lightning_selective.functional.options import InputType

PredictFn = Callable[[Any, Any, Any], Any]


class Predictions(NamedTuple):
    preds: Tensor
    target: Tensor
    input_type: InputType = "logits"
    ignore_index: int | None = -100
    confidence: Tensor | None = None
    watched: bool = False


def _column(values: Any) -> Any:
    """``[N, 1]`` as ``[N]``. So too the scalar that ``squeeze()`` makes of a last batch of one row."""
    if not isinstance(values, Tensor):
        return values
    return values.squeeze(1) if values.ndim == 2 else torch.atleast_1d(values)


def _from_mapping(result: Any) -> Predictions | None:
    if isinstance(result, Mapping) and "target" in result:
        for kind in ("logits", "probabilities"):
            if kind in result:
                confidence = _column(result.get("confidence"))
                return Predictions(_column(result[kind]), _column(result["target"]), kind, confidence=confidence)  # type: ignore[arg-type]
    return None


class PredictionReader:
    """Reads from the user's function if there is one, else from the step's dict, else from its one loss call."""

    def __init__(self, trainer: Any, stage: str, predict_fn: PredictFn | None) -> None:
        self._trainer, self._stage, self._predict_fn = trainer, stage, predict_fn
        self._module = trainer.lightning_module
        self._step_name = internals.STEP_NAMES[stage]
        self._calls: list[losses.LossCall] = []
        self._watcher = losses.LossWatcher(self._record)
        self._shielded = losses.fast_path_modules(self._module)

    def _record(self, call: losses.LossCall) -> None:
        if not any(seen.input is call.input and seen.target is call.target for seen in self._calls):
            # Copies, because the step may go on to change its logits in place.
            copies = {"scores": call.input.detach().clone(), "labels": call.target.clone()}
            self._calls.append(losses.LossCall(call.name, {**call.arguments, **copies}))

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """The context to run the step in."""
        self._calls.clear()
        return contextlib.nullcontext() if self._predict_fn else losses.watching(self._watcher, self._shielded)

    def read(self, batch: Any, outputs: Any, first: bool) -> Predictions | None:
        """None for a later batch that the step skipped. Only the ``first`` batch gets the checks that read values."""
        calls, self._calls = self._calls, []
        if self._predict_fn is not None:
            with internals.step_context(self._trainer, self._stage):
                result = self._predict_fn(self._module, batch, outputs)
            if isinstance(result, tuple | list) and len(result) in (2, 3):
                result = dict(zip(("logits", "target", "confidence"), result, strict=False))
            if (found := _from_mapping(result)) is None:
                raise WiringError(
                    "`predict_fn` must return (logits, target), (logits, target, confidence), or a dict with "
                    f'"logits" or "probabilities" and "target", but it returned a {type(result).__name__}.'
                )
            return found
        if (found := _from_mapping(outputs)) is not None:
            return found
        if not calls and outputs is None and not first:
            return None
        if len(calls) != 1:
            raise no_logits(self._step_name, losses.describe(calls) if calls else losses.NOTHING_SEEN)
        (call,) = calls
        if problem := call.problem():
            raise no_logits(self._step_name, f"its call {call} {problem}")
        scores, labels = call.arguments["scores"], call.arguments["labels"].reshape(-1)
        if first and self._watcher.sees_another_head(scores):
            raise no_logits(self._step_name, losses.ANOTHER_HEAD.format(call))
        if first and call.name == "nll_loss" and (scores.float().logsumexp(1).abs() > 0.05).any():
            raise no_logits(self._step_name, f"its call {call} is not on log-probabilities, as in a focal loss")
        return Predictions(
            scores.reshape(-1) if call.is_binary else scores,
            labels,
            "probabilities" if call.name == "binary_cross_entropy" else "logits",
            call.ignore_index,
            watched=True,
        )

    def with_dropout(self, found: Predictions, args: tuple[Any, ...], passes: int, check: bool) -> Predictions:
        """Repeat the step on ``args`` with dropout on, and use the spread of its predictions as the confidence."""
        trainer, module = self._trainer, self._module
        position = [argument for argument in args[1:] if isinstance(argument, int)]
        seed = hash((torch.initial_seed(), trainer.global_rank, *position)) % 2**63
        samples = []
        with (
            isolation.forked_randomness(found.preds.device, seed),
            internals.muted_logging(module),
            isolation.dropout_on(module),
            isolation.scratch_state(module),
        ):
            for _ in range(passes):
                batch = copy.deepcopy(args[0])
                with internals.step_context(trainer, self._stage), self.watching():
                    outputs = getattr(module, self._step_name)(batch, *args[1:])
                if (sample := self.read(batch, outputs, first=False)) is None:
                    raise no_logits(
                        self._step_name, "in training mode it computed no loss, so MC dropout has no samples"
                    )
                samples.append(sample.preds)
        stacked = torch.stack(samples)
        if check and bool((stacked == stacked[0]).all()):
            raise WiringError(
                f'confidence="mc_dropout" needs dropout, but {passes} passes in training mode gave the same output. '
                "Add nn.Dropout, or set timm's `drop_rate` above 0, or use the default confidence."
            )
        return found._replace(confidence=mc_dropout_confidence(found.preds, stacked, input_type=found.input_type))
