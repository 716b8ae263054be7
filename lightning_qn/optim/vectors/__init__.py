"""Flat vectors over the trainable parameters, and storage for many of them."""
