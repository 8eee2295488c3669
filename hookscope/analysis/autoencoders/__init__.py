"""Sparse autoencoders and transcoders: what they compute, and a file for each family of published ones."""
