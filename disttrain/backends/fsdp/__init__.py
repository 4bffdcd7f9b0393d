"""FSDP, versions 1 and 2, and their hybrid forms."""
