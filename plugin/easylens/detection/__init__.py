"""Lesion detection: in single images, slice by slice, and in 3-D."""
