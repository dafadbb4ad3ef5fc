"""Blocks of tokens that are cut from columns of lists, and the documents within any blocks."""
