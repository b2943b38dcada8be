"""Frozen definitions of models, datasets, label spaces, training runs and published values."""
