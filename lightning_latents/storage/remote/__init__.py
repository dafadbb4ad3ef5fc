"""Object stores and web servers. From the top down:

- `urls` finds what a source's URLs name, as `folders` and `files`.
- `ranges` reads samples without downloading shards.
- `openings` shares the answers that open a dataset between the ranks of a node.
- `store` makes requests until they succeed, at the pace that `retries` sets.
- `transport` makes a single request, in one of the `helpers` if the process was forked. `failures` says why it failed.
- `clients` sets up obstore, with the settings and credentials that `aws` and `google` find.
"""
