"""One retryable Kubernetes or Ray step each. Every step is right however often it is repeated."""
