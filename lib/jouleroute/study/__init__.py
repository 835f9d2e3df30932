"""The study: settings, the benchmarks, the run folder and its manifest, and what is stale."""
