"""Speed, memory and statistical guarantees, measured. ``make bench`` runs them all."""
