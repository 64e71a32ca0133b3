import os
import subprocess

import pytest

from tests.support import ROOT, require

SECRETS = ("TUNER_TOKEN", "TUNER_READ_TOKEN", "POSTGRES_PASSWORD", "RABBITMQ_PASSWORD")


def compose_config(folder):
    plugin = (
        subprocess.run("docker compose version", shell=True, capture_output=True).returncode == 0
    )
    if not plugin:
        require("docker-compose")
    command = ["docker", "compose"] if plugin else ["docker-compose"]
    command += [
        "-f",
        ROOT / "docker-compose.yml",
        "--env-file",
        folder / ".env",
        "--profile",
        "gpu",
    ]
    environment = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return subprocess.run([*command, "config"], env=environment, capture_output=True, text=True)


@pytest.mark.slow("runs a service for seconds")
def test_compose_accepts_the_file_once_it_has_secrets(tmp_path):
    (tmp_path / ".env").touch()
    assert "run make .env" in compose_config(tmp_path).stderr

    (tmp_path / ".env").unlink()
    subprocess.run(["make", "-f", ROOT / "Makefile", ".env"], cwd=tmp_path, check=True)
    secrets = dict(line.split("=") for line in (tmp_path / ".env").read_text().split())
    result = compose_config(tmp_path)
    assert result.returncode == 0, result.stderr
    assert len({secrets[name] for name in SECRETS}) == len(SECRETS)
    assert all(word in result.stdout for word in ("gpu-worker", *secrets.values()))
