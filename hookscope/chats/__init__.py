"""Logs and messages in, conversations out."""
