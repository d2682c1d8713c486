"""The default pipeline: alternates between the graphs and the estimators, section by section."""
