"""Activations and the run folder. Knows safetensors."""
