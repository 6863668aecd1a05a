"""Measurements beside the stock operators. docs/benchmarks.md has the method and the figures."""
