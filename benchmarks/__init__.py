"""Benchmarks of anchordet against baselines. docs/benchmarks.md has the commands."""
