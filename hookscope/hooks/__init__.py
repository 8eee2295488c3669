"""Read and change a model's states while it runs. Knows torch only."""
