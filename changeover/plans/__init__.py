"""Pure planning: a snapshot and a request give a plan, or a refusal."""
