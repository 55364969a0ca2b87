"""What a `BalancedHead` is made of: its sample of rows, its cells, its fit, and the marks of what it has seen."""
