"""The applications. Each folder has its driver, its stored files and its page."""
