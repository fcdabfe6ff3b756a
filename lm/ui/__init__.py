"""Flags, tables, panels and figures: what commands, reports and kinds show with. No jax."""
