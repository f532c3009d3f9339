"""Devices, distributed processes, files, hashing and errors."""
