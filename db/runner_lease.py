"""Lets one runner at a time work on a log's jobs, and tell the servers which workers it sees."""

import time
from typing import Any

from sqlalchemy import select

from tuner.db.database import Database, insert
from tuner.db.models import runner

_SECONDS = 5.0


class RunnerLease:
    def __init__(self, database: Database) -> None:
        self._database = database

    def renew(self, holder: str, workers: list[dict[str, Any]]) -> bool:
        """Take or keep the lease. False while another holder's has not run out."""
        now = time.time()
        row = {"id": 1, "holder": holder, "expires": now + _SECONDS, "workers": workers}
        is_free = (runner.c.holder == holder) | (runner.c.expires < now)
        with self._database.writing() as connection:
            statement = insert(connection.dialect.name, runner).values(row)
            statement = statement.on_conflict_do_update(
                index_elements=["id"], set_=row, where=is_free
            )
            return connection.execute(statement.returning(runner.c.id)).first() is not None

    def workers(self) -> list[dict[str, Any]]:
        rows = self._database.read(select(runner.c.workers).where(runner.c.expires > time.time()))
        return list(rows[0].workers) if rows else []
