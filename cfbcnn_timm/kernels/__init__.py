"""CPU-only fast paths."""
