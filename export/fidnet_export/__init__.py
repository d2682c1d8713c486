"""Turns a FIDNet checkpoint into a model file for the runtime."""
