"""Brings a database to the present schema, or says why it is no log of ours."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from tuner.core.errors import LogError
from tuner.db.models import REVISION

MIGRATIONS = Path(__file__).parent / "migrations"

_migrating = threading.Lock()  # Alembic keeps its context in a global


def stored_revision(connection: Connection, location: str) -> str | None:
    """None for an empty database."""
    tables = set(inspect(connection).get_table_names())
    if not tables:
        return None
    if not {"alembic_version", "devices", "trials", "schedules"} <= tables:
        raise LogError(f"{location} is a database, but not a tuner log")
    revision = str(connection.scalar(text("SELECT version_num FROM alembic_version")))
    if revision > REVISION:
        raise LogError(
            f"{location} was written by a newer tuner (schema {revision}); upgrade tuner"
        )
    return revision


def upgrade(connection: Connection, revision: str = "head") -> None:
    # Imported here: most logs are up to date, and a look-up should start quickly.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with _migrating:
        command.upgrade(config, revision)
