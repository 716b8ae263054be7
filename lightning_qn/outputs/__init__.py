"""What a run writes and displays: its result, curve, plots, progress bar and checkpoint."""
