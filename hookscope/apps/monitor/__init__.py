"""Run a probe over long transcripts, and say which rows stand out from harmless ones."""
