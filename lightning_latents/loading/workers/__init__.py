"""Worker processes, which take the place of the threads where `num_workers` is above 0."""
