"""`val_fraction`: hold rows out for validation, and keep them out of training in every source and after a resume."""
