"""The wiring errors, each with the lines that fix it."""

EXPLICIT_LOGITS = """Tell the callback what to monitor. Either return it from the step:

    return {"logits": logits, "target": target}

or leave the module as it is and pass a function:

    def predict(module, batch, outputs):
        return module(batch[0]), batch[1]  # logits, target

    SelectiveCallback(..., predict_fn=predict)"""

EXPLICIT_GROUPS = (
    'Return the groups from the step, in the order of its rows: {"logits": logits, "target": target, "group": groups}'
)

_EXPLICIT_DRO = """Drop `dro=` from the callback, which will still log the weights, and apply the loss in the module:

    self.dro = GroupDRO(num_groups)        # in __init__
    loss = self.dro(per_row_loss, groups)  # in training_step; per_row_loss is [N], from reduction="none\""""

UNTRACED = (
    "{:,} prediction(s) do not come from exactly one row that has a group. That happens with soft targets, as mixup "
    "makes, and when `group_fn` picks other rows than the step does"
)


class WiringError(ValueError):
    """The callback cannot find, or cannot be sure of, something it needs."""


class NoGroupsError(WiringError):
    """Nothing holds this stage's groups."""


def no_logits(step: str, seen: str) -> WiringError:
    sentence = seen if seen.endswith("\n") else f"{seen}."
    return WiringError(
        f"SelectiveCallback cannot tell the logits and targets of `{step}`: {sentence}\n{EXPLICIT_LOGITS}"
    )


def no_takeover(seen: str) -> WiringError:
    return WiringError(f"SelectiveCallback cannot switch `training_step` to group DRO: {seen}.\n{_EXPLICIT_DRO}")
