"""Files and tables in, records and prompts out."""
