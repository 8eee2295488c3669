"""Find the blocks, pick the tokens, fill the buffers, edit the stream. Knows torch only."""
