"""What the lens found, as plain data."""
