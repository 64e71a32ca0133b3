"""The SQL log."""
