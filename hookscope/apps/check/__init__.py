"""`hookscope check`: each public call against the plain forward, on the user's own model and machine."""
