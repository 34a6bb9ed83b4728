"""Fitting of the segmenters of `easylens.measurement` to the masks of a bank's cases."""
