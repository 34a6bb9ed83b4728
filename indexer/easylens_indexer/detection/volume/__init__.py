"""Fitting the 3-D detector: raw descriptor rows from each case, and the models derived from them per version."""
