"""Load a model, tokenise, plan a window and run it. Knows transformers."""
