"""From the fields that a source stores to the fields of a batch."""
