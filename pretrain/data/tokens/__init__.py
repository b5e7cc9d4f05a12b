"""Files of token ids, read in place as one stream."""
