"""What is known of a model: its blocks, its limits, its identity and its head."""
