"""The HTTP service: its routes, its job runner and its dashboard."""
