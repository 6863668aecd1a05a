"""The parts from which the activities roll a RayService out: its specs, its new cluster, and the probes."""
