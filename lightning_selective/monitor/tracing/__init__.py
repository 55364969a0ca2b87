"""From one unedited step to `Predictions`, in plain PyTorch. What a step does not prove is refused.

A `Tracer` sees each torch call of the step, and keeps `Facts` about each tensor: which layers and which tensors of the
batch it came from, and a `Trail` that tells where each of its elements was before. Wherever scores meet a tensor of
the batch, it records a `Pairing`. `choosing` then decides which pairing is the prediction, `rows` finds the group of
each prediction, and `StepReader` puts those steps together.
"""
