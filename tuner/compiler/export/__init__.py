"""Standalone libraries, which run with no Python and no LLVM."""
