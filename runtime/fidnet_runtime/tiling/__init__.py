"""Cutting a cube into sections and tiles, and joining their results."""
