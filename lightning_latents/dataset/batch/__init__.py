"""Copy located rows into the tensors and lists of a batch."""
