"""Arithmetic on shards: computed where they lie, then merged."""
