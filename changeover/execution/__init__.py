"""What an activity is, and how one is run: with the lock checked, and retried on passing faults."""
