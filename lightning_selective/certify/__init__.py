"""The decision rule, and the promises that held-out rows can show about it."""
