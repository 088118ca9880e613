"""The `rorqual` command."""
