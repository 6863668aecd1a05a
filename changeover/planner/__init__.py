"""Reads what a plan needs from the cluster, and tries its writes as dry runs. It changes nothing."""
