"""What in a prompt caused an answer, and where the model read it."""
