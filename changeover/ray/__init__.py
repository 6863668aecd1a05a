"""Ray's dashboard, and the agent: our small job inside a Ray cluster."""
