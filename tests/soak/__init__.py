"""One run that meets hundreds of seeded faults, and must end as if it had met none."""
