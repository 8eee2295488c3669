"""Grade a reply against its expected answers, by rules."""
