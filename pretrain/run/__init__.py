"""A run on the disk: its directory, lock, records and history. No torch."""
