"""Tables, figures, TensorBoard summaries and the TensorBoard tab, all drawn from results.

Only `summarize` and `verdicts` may import torch: TensorBoard and the drawing process load the rest without it.
"""
