"""The verdict on one model, and the comparison of two."""
