"""What is measured. A probe returns a `Record`, and does not know where that goes."""
