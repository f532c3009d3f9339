"""Algorithm 1, and what lets it run fast, on many processes, and again after a fault."""
