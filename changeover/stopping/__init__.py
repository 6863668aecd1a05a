"""The parts from which the activities end a run: the notice, the watch on pods, the logs and the teardown."""
