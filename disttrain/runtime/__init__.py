"""What every rank needs before it trains: the other ranks, its device, seeds, checks and messages."""
