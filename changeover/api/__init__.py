"""Requests, results, errors and the client: what programs use."""
