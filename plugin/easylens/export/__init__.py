"""Results as JSON and as files for other programs."""
