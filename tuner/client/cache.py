"""The service's last answers, for when it is down."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import BaseModel, ValidationError

from tuner.core.errors import TunerError
from tuner.text_files import writing

Model = TypeVar("Model", bound=BaseModel)


class Cache:
    """It is only a help: one that cannot be read or written is passed over."""

    def __init__(self, service: str) -> None:
        name = hashlib.sha256(service.encode()).hexdigest()[:16]
        self._folder = platformdirs.user_cache_path("tuner") / "services" / name

    def get(self, kind: type[Model], name: str) -> Model | None:
        with suppress(OSError, ValidationError):
            return kind.model_validate_json(self._path(name).read_bytes())
        return None

    def put(self, name: str, value: BaseModel | None) -> None:
        with suppress(OSError, TunerError):
            if value is None:
                self._path(name).unlink()
                return
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with writing(self._path(name)) as file:  # builds run in parallel
                file.write(value.model_dump_json())

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"
