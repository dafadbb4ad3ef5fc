"""The node's cache, for all that cannot be mapped where it lies. `docs/architecture.md` explains it.

cache.py      `Cache`, and the files that are inflated or converted into the cache
fetched.py    the files that are downloaded or copied into it
shard.py      how one shard comes into the part that evicts, or into memory if there is no room
folder.py     one sub-folder: who writes a missing file, and who makes room for it
leases.py     this process's leases in a folder
eviction.py   how much room is lacking, and which shards go first
owners.py     the lock scheme: whose a lease or a half-written file is, and whether that process still lives
leftovers.py  what an earlier version or a crashed machine has left, and is not to be trusted
"""
