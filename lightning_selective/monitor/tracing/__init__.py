"""From one unedited step to `Predictions`, in plain PyTorch. What a step does not prove is refused.

A `Tracer` sees each torch call of the step. For each tensor it keeps a `Value`: the layers and the tensors of the batch
that it came from, and a `Lineage` that tells where each of its elements was before. Wherever scores are combined with
a target, it records a `Comparison`. `choosing` then decides which of them is the prediction, `reading` finds the rows
that count, `rows` finds the group of each, and `StepReader` puts those steps together.
"""
