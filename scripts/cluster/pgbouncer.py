"""A private PgBouncer, which hands each transaction whichever connection is free."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from scripts.cluster.program import Program, free_port, listens

_CONFIG = """\
[databases]
{database} = host={url.hostname} port={url.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {home}/users
pool_mode = transaction
default_pool_size = 2
"""


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class PgBouncer(Program):
    """`url` leads through it to the database at `address`."""

    def __init__(self, folder: Path, address: str) -> None:
        home, port, url = folder / "pgbouncer", free_port(), urlsplit(address)
        home.mkdir(mode=0o700)
        (home / "users").write_text(f'"{url.username}" "{url.password}"\n')
        settings = _CONFIG.format(database=url.path[1:], url=url, port=port, home=home)
        (home / "pgbouncer.ini").write_text(settings)
        command = [find_pgbouncer(), home / "pgbouncer.ini"]
        if os.geteuid() == 0:  # it refuses root
            shutil.chown(home, "postgres")
            command += ["--user", "postgres"]
        self.url = address.replace(f":{url.port}/", f":{port}/")
        super().__init__(command, folder / "pgbouncer.log", is_ready=lambda: listens(port))
