"""2-D detection: scoring an image's patches, and thresholding the scores."""
