"""The Hydra command: configuration, launching, sweeps and the run directory."""
