"""Errors, options and the values that all other folders speak in. Knows nothing of those."""
