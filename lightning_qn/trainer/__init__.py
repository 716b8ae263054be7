"""The Lightning integration: mixins, callback, optimizer loop and checkpoints."""
