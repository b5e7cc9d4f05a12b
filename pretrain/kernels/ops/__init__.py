"""One file an op. Importing one declares its primitives."""
