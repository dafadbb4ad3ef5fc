"""The order of the rows within a lane, and of the lanes among each other."""
