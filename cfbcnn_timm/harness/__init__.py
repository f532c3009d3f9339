"""The benchmark: train configurations, measure them, keep records and publish tables."""
