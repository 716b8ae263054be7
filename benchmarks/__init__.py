"""Benchmarks against other implementations. docs/benchmarks.md has the methods and results."""
