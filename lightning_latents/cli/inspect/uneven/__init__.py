"""What `inspect` says of rows that differ in size."""
