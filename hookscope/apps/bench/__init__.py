"""Peak memory and time of each way to read hidden states."""
