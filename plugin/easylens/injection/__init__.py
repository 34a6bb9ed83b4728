"""Injection of findings into a model: the token rewrite and the cue, inside its forward pass."""
