"""Rows that arrive one block at a time."""
