"""The one kind of warning that the package gives."""

import warnings


class SelectiveWarning(UserWarning):
    """Says why a number is missing, or gives the limit of a number that is true."""


def warn(message: str) -> None:
    """Give a `SelectiveWarning`, at the line that called the function which warns."""
    warnings.warn(message, SelectiveWarning, stacklevel=3)
