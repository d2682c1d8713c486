"""Applies estimated parameters to rows, by running the bundled graphs and the network."""
