"""A user's own predictions and models."""
