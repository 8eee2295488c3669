"""Files of questions or logs in, checked tasks out."""
