"""The `qnd` command."""
