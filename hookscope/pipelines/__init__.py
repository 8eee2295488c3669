"""Whole jobs, from the input to its tables and pages."""
