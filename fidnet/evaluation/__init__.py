"""Scoring a model on clean cubes with added noise."""
