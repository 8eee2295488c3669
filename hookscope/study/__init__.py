"""Tasks, conditions, graders and the context experiment."""
