"""Weights from and for elsewhere: transformers' families, `model.init_from`, upcycling and growth."""
