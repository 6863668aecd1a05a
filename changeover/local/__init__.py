"""A throwaway cluster that needs no root and no Docker, for the demo and the tests."""
