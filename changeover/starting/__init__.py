"""The parts from which the activities start a new run."""
