"""The kernel IR, the builder that templates write it with, and its printers."""
