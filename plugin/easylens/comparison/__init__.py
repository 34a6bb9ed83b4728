"""Comparison of two scans of one patient: registration, matching of lesions, and their change."""
