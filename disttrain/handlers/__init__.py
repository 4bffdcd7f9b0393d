"""Handlers to attach to a trainer."""
