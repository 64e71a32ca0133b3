"""Benchmarks. Run each as a module from the repository's root, on an idle machine."""
