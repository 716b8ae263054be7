"""Inverse Hessian estimates."""
