"""Resolves a config into a job, and checks it, before any rank starts."""
