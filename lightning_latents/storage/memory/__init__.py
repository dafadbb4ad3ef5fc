"""Bytes in this process's memory: maps, the gather, and hints to the kernel about pages."""
