"""Rows that are loose files: listing them, and reading them."""
