"""The rows of each batch that one rank reads, in training and in evaluation."""
