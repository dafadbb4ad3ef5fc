"""Streams of tokens, read as blocks."""
