"""`pretrain data stats`: lengths, duplicates and leaks, from the token cache, in bounded memory."""
