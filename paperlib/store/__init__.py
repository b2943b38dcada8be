"""Records, runs and snapshot manifests on disk: the user's own, and the shipped ones."""
