"""Matplotlib figures of plain numbers, and the style that all figures share. None of them touches pyplot."""
