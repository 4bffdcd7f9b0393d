"""What a user's model holds and does in a pass, whichever backend runs it."""
