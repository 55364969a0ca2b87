"""Shows a report: as numbers, text tables, figures, TensorBoard's events and tab, and a page.

`summarize` turns a report into a `summary`, from which the rest is drawn. TensorBoard and the figure worker load
`plugin` and `figure` without torch, so those and their imports avoid it.
"""
