"""Models in the format of transformers, in and out."""
