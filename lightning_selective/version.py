"""The version, apart from the package's front door so that any floor can read it."""

__version__ = "0.3.0"
