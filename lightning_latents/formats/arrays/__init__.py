"""Files of arrays: NumPy's, safetensors and torch's."""
