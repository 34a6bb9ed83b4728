"""Metrics computed from predictions and the ground truth."""
