"""What the gradients of a run did, read from its folder."""
