"""Settings, the run folder, its manifest, and what is stale."""
