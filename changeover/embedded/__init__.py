"""The Temporal that is started in the background when none is configured, and installing servers."""
