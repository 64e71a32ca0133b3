"""The service and its fleet from local programs, all on loopback: for `make cluster` and tests."""
