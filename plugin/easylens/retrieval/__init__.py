"""A loaded bank version, and its vector tables."""
