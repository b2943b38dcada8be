"""Files to verified, ordered images and weights, without torch."""
