"""Segmentation and measurement of lesions, and matching them with reference annotations."""
