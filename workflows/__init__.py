"""What happens, in order: one short file per operation, with no I/O."""
