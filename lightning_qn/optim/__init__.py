"""The optimizers, which depend on torch and NumPy only."""
