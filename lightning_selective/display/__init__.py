"""Tables, figures, TensorBoard summaries and the TensorBoard tab, all drawn from results.

TensorBoard and the drawing process load `plugin` and `figure` without torch, so those and their imports avoid it.
"""
