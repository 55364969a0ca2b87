"""The rows that a `BalancedHead` is fitted on, and its fit."""
