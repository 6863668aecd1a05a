"""The Kubernetes API: finding a cluster, logging in, reading, writing and watching."""
