"""The service's wire models, and its HTTP client."""
