"""What commit 21f8aeb released: its names, its flags, its log tags and the files that it wrote."""
