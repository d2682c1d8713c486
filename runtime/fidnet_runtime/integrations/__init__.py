"""Adapters for other libraries' array types."""
