"""Which rank this is, and whether the ranks agree."""
