"""The refusals, each with the lines that fix it."""

_SAY_THE_LOGITS = """Tell the callback what to monitor, with the logits whose argmax is your prediction. Return them \
from the step:

    return {"logits": logits, "target": target}

or leave the module as it is and pass a function:

    def predict(module, batch, outputs):
        return module(batch[0]), batch[1]  # logits, target

    SelectiveCallback(..., predict_fn=predict)

If your prediction is not the argmax of any logits, return whether each row is right, and how sure you are of it:

    return {"correct": predicted == target, "confidence": confidence}"""

SAY_THE_GROUPS = """Return the groups from the step, in the order of its rows:

    return {"logits": logits, "target": target, "group": groups}

    SelectiveCallback(..., group_key="group")  # in place of any other source of groups
"""

_APPLY_DRO = """Drop `dro=` from the callback, which will still log the weights, and apply the loss in the module:

    self.dro = GroupDRO(num_groups)        # in __init__
    loss = self.dro(per_row_loss, groups)  # in training_step; per_row_loss is [N], from reduction="none\""""


class WiringError(ValueError):
    """The callback cannot find, or cannot be sure of, something it needs."""


class NoGroupsError(WiringError):
    """Nothing holds this stage's groups."""


class UnreadableError(Exception):
    """The step does not prove what it predicts. The message is a clause, which ends in a new line if it has the fix."""


def no_logits(step_name: str, reason: str) -> str:
    ending = f"{reason}\nOtherwise: " if reason.endswith("\n") else f"{reason}.\n"
    return f"SelectiveCallback cannot tell the logits and targets of `{step_name}`: {ending}{_SAY_THE_LOGITS}"


def cannot_replace_loss(reason: str) -> WiringError:
    return WiringError(f"SelectiveCallback cannot switch `training_step` to group DRO: {reason}.\n{_APPLY_DRO}")
