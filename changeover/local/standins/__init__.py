"""Imitations of the node, the operators and Ray. They model only the traps that a test names.

They are written from upstream's behaviour. None waits for Changeover, or uses its code for more than API calls.
"""

DOWN = "changeover.io/operators-down"
"""A label that makes the stand-in operators ignore a namespace, and forget what they remembered of it."""
BLOCKED_PORT = "example.com/blocked-port"
"""A label that keeps the API server from reaching that port of a pod."""
