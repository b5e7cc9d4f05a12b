"""`pretrain data`. Each action has a module of its own, such as `data_prepare`."""

ACTIONS = {
    "prepare": "tokenize ahead of training",
    "stats": "measure lengths, duplicates, and leaks into the validation data",
    "show": "print a step's batch, with each row's documents",
}
