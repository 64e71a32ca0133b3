"""A private PostgreSQL."""

import os
import secrets
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import psycopg

from scripts.cluster.program import Program, free_port


def find_postgres() -> Path | None:
    """The folder of its programs, which Debian keeps off the path."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = shutil.which("initdb") or (installed[-1] if installed else None)
    return Path(found).resolve().parent if found else None


class Postgres(Program):
    stop_signal = signal.SIGINT  # does not wait for clients

    def __init__(self, folder: Path) -> None:
        programs, home, port, password = (
            find_postgres(),
            folder / "postgres",
            free_port(),
            secrets.token_hex(),
        )
        assert programs
        home.mkdir(mode=0o700)
        (home / "password").write_text(password)
        options = {"cwd": home} | (
            {"user": "postgres"} if os.geteuid() == 0 else {}
        )  # it refuses root
        if "user" in options:
            shutil.chown(home, "postgres")
        setup = [
            "-U",
            "tuner",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
            "-N",
        ]
        subprocess.run(
            [programs / "initdb", "-D", "data", *setup], check=True, capture_output=True, **options
        )
        self._server = f"postgresql://tuner:{password}@127.0.0.1:{port}"
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        super().__init__(command, folder / "postgres.log", is_ready=self._answers, **options)
        self._pid_file = home / "data" / "postmaster.pid"

    def kill(self) -> None:
        super().kill()
        self._pid_file.unlink(missing_ok=True)

    def new_database(self) -> str:
        """The URL of an empty one."""
        name = f"log_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self._server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._server}/{name}"

    def _answers(self) -> bool:
        try:
            psycopg.connect(f"{self._server}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True
