"""Fitting the contrast method's detectors. Every fit is closed-form."""
