"""Run `predict` on files, and write `predictions.json`, drawings and pre-labels."""
