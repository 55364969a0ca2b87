"""Remedies for a failing group: the balanced head, group DRO, balanced sampling and derived classifiers."""
