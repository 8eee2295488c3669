"""Arrays in, tables out. No model, no files."""
