"""Imitations of the node, the operators and Ray. They model only the traps that a test names."""

DOWN = "changeover.io/operators-down"
"""A label that makes the stand-in operators ignore a namespace, and forget what they remembered of it."""
