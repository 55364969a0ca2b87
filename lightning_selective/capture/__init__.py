"""From one step to `Predictions`, in plain PyTorch.

`watcher` notes each operation of a step in a `graph`. Afterwards `trail` follows the loss's target back to the batch,
`masks` finds the rows that the loss leaves out, and `scores` checks that the loss saw the model's plain prediction.
`reading` puts these together for monitoring, and `takeover` for the DRO switch.
"""
