"""Measures what each task uses, and gathers that in the leader."""
