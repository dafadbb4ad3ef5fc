"""Single requests to a store: its settings and credentials, the client, and retries."""
