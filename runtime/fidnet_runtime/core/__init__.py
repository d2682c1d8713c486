"""Arrays, no-data samples, statistics, resources and errors, which every other part uses."""
