"""From one step to `Predictions`, in plain PyTorch.

`watcher` notes each operation of a step in a `graph`, but for those that `hiding` spares it. Afterwards `finding` takes
the scores and the target from a loss call or from one of the `meetings`, as `choosing` decides. `trail` follows the
target back to the batch, `masks` finds the rows that the step leaves out, and `scores` checks that the scores are the
model's plain prediction. `reading` puts these together for monitoring, and `takeover` for the DRO switch.
"""
