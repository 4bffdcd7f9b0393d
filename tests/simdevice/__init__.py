"""A simulated accelerator, "sim", for machines without a GPU. docs/development.md says what it can show."""
