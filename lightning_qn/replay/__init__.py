"""Windows of batches: caching, replaying and stepping on them, without Lightning."""
