"""Analyses of a dataset: its statistics, its label issues and its mirror symmetry."""
