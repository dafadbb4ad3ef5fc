"""Lanes whose items are not single rows: packs, and the slots of rows with weights."""
