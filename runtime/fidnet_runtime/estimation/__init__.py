"""Estimators of the pipeline's parameters. They run in NumPy, on bounded samples and on sums."""
