"""Collectives between ranks, and access to DDP and FSDP2 wrappers."""
