"""Shows a report: as numbers, text tables, figures, TensorBoard's events and tab, and a page.

`summarize` turns a report into a `summary`, from which the rest is drawn. TensorBoard loads `plugin` without
torch, so that module and its imports avoid it.
"""
