"""`hookscope examples`: each unit's top examples, as a table and a page."""
