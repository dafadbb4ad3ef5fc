"""What changes in the course of a run: weights, batch sizes and skips, and the history of such changes."""
