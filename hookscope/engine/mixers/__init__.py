"""What carries information between tokens, done over a prefix tree: attention, and recurrent state."""
