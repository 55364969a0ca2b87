"""The parts that the recipes share."""
