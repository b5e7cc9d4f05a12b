"""Finds a source's files, and decides which of them are training data."""
