"""Our own format: safetensors shards and a JSON manifest."""
