"""Small scripts drawn from a seed. Each must be exact against plain PyTorch, or told.

A script has one kind of batch, collate function, loss, model, optimizer, data source, handler and way to run. To
add a kind, add an entry to its module's table; the first entry of a table is the plainest.

script.py draws, training.py trains with disttrain, reference.py trains without it, and verdict.py compares.
"""
