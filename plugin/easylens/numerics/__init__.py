"""Numerical routines that the detectors and their fitters share."""
