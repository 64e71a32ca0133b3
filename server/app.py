"""The FastAPI application."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

import tuner
from tuner.client import wire
from tuner.db.log import Log
from tuner.server.context import Context
from tuner.server.guard import Guard
from tuner.server.job_events import JobEvents
from tuner.server.problems import handle_problems
from tuner.server.routes import fleet, job_forms, jobs, schedules, trials
from tuner.server.settings import MAX_UPLOADS, Settings

_STATIC = Path(__file__).parent / "static"
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def create_app(
    settings: Settings, log: Log, is_stopping: Callable[[], bool] = lambda: False
) -> FastAPI:
    """`is_stopping` tells event streams to end, so that they do not hold up a shutdown."""
    problems: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": wire.Problem, "description": "Refused"}
    }
    app: FastAPI = FastAPIOffline(
        title="tuner", version=tuner.__version__, redoc_url=None, responses=problems
    )
    app.state.context = Context(settings, log)
    app.state.job_events = JobEvents(log.jobs, is_stopping)
    app.state.uploads = asyncio.Semaphore(MAX_UPLOADS)
    app.add_middleware(Guard, settings=settings)
    handle_problems(app)
    # The guard checks the token; this only tells the OpenAPI page to ask for it.
    security = [Depends(HTTPBearer(auto_error=False))] if settings.token else []
    for routes in (job_forms, jobs, schedules, trials, fleet):
        app.include_router(routes.router, dependencies=security)
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/", include_in_schema=False)
    def dashboard() -> FileResponse:
        return FileResponse(_STATIC / "index.html", headers={"Content-Security-Policy": _POLICY})

    return app
