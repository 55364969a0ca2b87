"""One script per data set. Run them from the checkout, as in ``python -m recipes.waterbirds --help``."""
