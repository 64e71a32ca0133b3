"""A service that has none of a kernel's code still keeps and serves its results."""

import httpx
import pytest

import tuner
from tests.support import require, run_python
from tests.user_code.kernels import DELAYS, SCALE, vectors

SECOND_MACHINE = """
import sys, tuner
from tests.user_code.kernels import DELAYS, vectors
scale = tuner.from_source("copy.c", "scale", DELAYS, outputs=[0], db=sys.argv[1])
y, x, n = vectors()
scale(y, x, n)
print(scale.best(y, x, n, strict=True).config, scale.best(*vectors(300)).source, (y == 2 * x).all())
"""


@pytest.mark.slow("runs a service for seconds")
def test_a_second_machine_gets_the_config_without_measuring_and_no_source_is_sent(
    routes_only, database, tmp_path, monkeypatch
):
    require("cc")
    url, sent, send = routes_only(database), [], httpx.Client.send

    def spy(client, request, **options):
        sent.append(request.read().decode())
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", spy)
    (path := tmp_path / "scale.c").write_text(SCALE)
    tuner.from_source(path, "scale", DELAYS, outputs=[0]).tune(*vectors(), db=url)
    assert "tuner.kernel.scale" in "".join(sent)
    assert "usleep" not in "".join(sent)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "copy.c").write_text(SCALE)
    home = {name: str(elsewhere) for name in ("HOME", "TUNER_CACHE_DIR", "XDG_CACHE_HOME")}
    with tuner.Log(database) as log:
        measured = len(list(log.all_trials()))
        result = run_python("-c", SECOND_MACHINE, url, cwd=elsewhere, env=home)
        assert (result.stdout, result.stderr) == ("{'DELAY': 0} transferred True\n", "")
        assert len(list(log.all_trials())) == measured

    (record,) = httpx.get(f"{url}/v1/schedules").json()["schedules"]
    refusal = httpx.post(f"{url}/v1/jobs", json={"workloads": [record["workload"]]})
    assert refusal.status_code == 422
    assert "load the plug-in that declares it" in refusal.json()["detail"]
