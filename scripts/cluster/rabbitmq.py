"""A private RabbitMQ, with a plain port and a TLS one."""

import os
import secrets
import shutil
import subprocess
from pathlib import Path
from typing import Self

from scripts.cluster.program import Program, free_port, listens

_CONFIG = """\
listeners.tcp.1 = 127.0.0.1:{port}
listeners.ssl.1 = 127.0.0.1:{tls_port}
ssl_options.certfile = {home}/broker.pem
ssl_options.keyfile = {home}/broker.key
ssl_options.verify = verify_none
distribution.listener.interface = 127.0.0.1
default_user = tuner
default_pass = {password}
log.console = true
log.file = false
"""


def find_rabbitmq() -> str | None:
    # Debian's own wrapper on the path would switch to the system's broker and user.
    return shutil.which("rabbitmq-server", path="/usr/lib/rabbitmq/bin") or shutil.which(
        "rabbitmq-server"
    )


def self_signed(stem: Path) -> Path:
    """A certificate for localhost, which is its own authority."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    files = [
        "-addext",
        "subjectAltName=DNS:localhost",
        "-keyout",
        f"{stem}.key",
        "-out",
        f"{stem}.pem",
    ]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return stem.with_suffix(".pem")


class RabbitMq(Program):
    def __init__(self, folder: Path) -> None:
        home, password = folder / "rabbitmq", secrets.token_hex()
        port, tls_port, cluster_port, mapper_port = (free_port() for _ in range(4))
        home.mkdir(mode=0o700)
        self.url = f"amqp://tuner:{password}@127.0.0.1:{port}"
        self.tls_url = f"amqps://tuner:{password}@localhost:{tls_port}"
        self.certificate = self_signed(home / "broker")
        settings = _CONFIG.format(home=home, port=port, tls_port=tls_port, password=password)
        (home / "rabbitmq.conf").write_text(settings)
        (home / "plugins").write_text("[].")
        environment = {
            "HOME": home,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": mapper_port,
            "RABBITMQ_CONF_ENV_FILE": home / "none",
            "RABBITMQ_CONFIG_FILE": home / "rabbitmq.conf",
            "RABBITMQ_DIST_PORT": cluster_port,
            "RABBITMQ_ENABLED_PLUGINS_FILE": home / "plugins",
            "RABBITMQ_LOG_BASE": home,
            "RABBITMQ_MNESIA_BASE": home / "data",
            "RABBITMQ_NODENAME": "tuner@localhost",
            # Idle schedulers would spin on the cores that kernels are timed on.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }
        texts = {name: str(value) for name, value in environment.items()}
        super().__init__(
            [find_rabbitmq()], folder / "rabbitmq.log", texts, lambda: listens(tls_port)
        )
        # Erlang's port mapper, which the broker would otherwise start as a daemon and leave behind.
        self._mapper = Program(["epmd"], folder / "epmd.log", texts, lambda: listens(mapper_port))
        self._environment = os.environ | texts

    def add_virtual_host(self, name: str, default_queue_type: str) -> str:
        """Returns its URL."""
        control = Path(str(find_rabbitmq())).with_name("rabbitmqctl")
        for command in (
            ["add_vhost", name, "--default-queue-type", default_queue_type],
            ["set_permissions", "--vhost", name, "tuner", ".*", ".*", ".*"],
        ):
            subprocess.run(
                [control, *command], env=self._environment, check=True, capture_output=True
            )
        return f"{self.url}/{name}"

    def __enter__(self) -> Self:
        self._mapper.start()
        try:
            return self.start()
        except BaseException:
            self._mapper.kill()
            raise

    def __exit__(self, *exception: object) -> None:
        self.kill()  # its folder is thrown away next
        self._mapper.kill()
