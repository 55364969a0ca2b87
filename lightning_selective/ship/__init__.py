"""`SelectiveModel`, which applies a certified rule, and its export."""
