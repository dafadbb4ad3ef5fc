"""Object stores and web servers. From the top down:

- `urls` finds what a source's URLs name, as the folders and files of `objects`.
- `ranges` reads samples without downloading shards.
- `store` makes requests until they succeed, at the pace that `retries` sets.
- `transport` makes a single request, in one of the `helpers` if the process was forked. `failures` says why it failed.
- `clients` sets up obstore, with the settings and credentials that `aws` and `google` find.
"""
