"""Alembic migrations, which `tuner.db.schema` runs when a log is opened."""
