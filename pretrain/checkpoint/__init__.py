"""Our checkpoints. Only saving and loading a live model need torch."""
