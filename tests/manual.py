"""Runs the manual's examples as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from scripts.cluster.program import free_port
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGH = ROOT / "docs" / "walkthrough.md"

_SERVE = """tuner serve --port {port} &
trap "kill $!; wait" EXIT
until curl http://127.0.0.1:{port}/healthz; do kill -0 $!; sleep 0.2; done"""


def examples(page, language):
    """Those of one page, as one script. A comment before a block says why it cannot be run."""
    blocks = re.findall(
        rf"(<!-- not run: [^\n]+ -->\n)?```{language}\n(.*?)```", page.read_text(), re.DOTALL
    )
    return "\n".join(code for excuse, code in blocks if not excuse)


def run_shell_examples(page, folder, programs=Path(sys.executable).parent, **environment):
    """Each search gets two trials in place of its time, and the service a port of its own."""
    script, port = examples(page, "sh").replace(":8000", ":{port}"), free_port()
    script = re.sub(r"^tuner serve$", _SERVE, script, flags=re.MULTILINE).replace(
        "{port}", str(port)
    )
    script = re.sub(r"--time \w+", "--trials 2", re.sub(r"time_limit=\w+", "trials=2", script))
    script = f'curl() {{ command curl --silent --fail-with-body "$@"; }}\n{script}'
    environment["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
