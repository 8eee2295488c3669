"""Run rows of token ids through a model as cheaply as it can be done. Knows no files."""
