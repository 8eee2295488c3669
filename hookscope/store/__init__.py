"""Activations, and the folder that holds a run."""
