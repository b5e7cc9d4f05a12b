"""Tokenizes text and records into the token cache."""
