"""The public calls that run a model: a file each, named for its call."""
