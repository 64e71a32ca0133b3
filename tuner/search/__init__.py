"""Decides which configs to measure, and runs the tuning loop."""
