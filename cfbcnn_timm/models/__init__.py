"""The networks and their timm registration. This package imports neither datasets, pandas nor Accelerate."""
