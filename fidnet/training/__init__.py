"""Training a FIDNet: settings, the loop, and the run directory."""
