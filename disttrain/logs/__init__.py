"""Logging: probes measure, sinks write, and a logger joins the two."""
