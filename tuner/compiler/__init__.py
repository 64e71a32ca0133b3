"""What a compiler calls at build time: look a schedule up, and build its kernel."""
