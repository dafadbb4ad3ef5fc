"""Run the user's code on the CPU: `transform`, `collate_fn` and `batch_transforms`."""
