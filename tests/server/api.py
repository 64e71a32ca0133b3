"""A small client for tests, which speaks plain HTTP."""

import httpx

from tests.support import wait_until

DENSE = {"op": "dense", "m": 8, "n": 64, "k": 48, "bias": True}
# Its tensors are small enough to be accepted, and its reference takes hours.
ENDLESS = {"op": "group_conv2d", "input": [1, 1, 3000, 3000], "out_channels": 1, "kernel": 1001}


class Api(httpx.Client):
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=30)

    def read(self, path, **query):
        return self.get(path, params=query).raise_for_status().json()

    def submit(self, *workloads, **fields):
        response = self.post(
            "/v1/jobs", json={"workloads": workloads or [DENSE], "threads": 1} | fields
        )
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def upload(self, content, name="net.onnx", field="model", headers=None, **fields):
        """Post a job as a form, and return the response."""
        files, data = {field: (name, content)}, {"threads": 1} | fields
        return self.post("/v1/jobs", files=files, data=data, headers=headers)

    def job_when(self, job, condition, seconds=120):
        """The job, once the condition holds of it. Outages are waited out."""

        def check():
            try:
                found = self.read(f"/v1/jobs/{job}")
            except httpx.HTTPError:
                return None
            if condition(found):
                return found
            assert found["state"] in ("queued", "running"), found
            return None

        return wait_until(check, seconds)

    def job_in(self, job, state):
        return self.job_when(job, lambda found: found["state"] == state)

    def job_past(self, job, trials):
        return self.job_when(job, lambda found: found["progress"]["trials"] >= trials)

    def trials(self, job, final=False):
        trials = self.read(f"/v1/jobs/{job}/trials", limit=1000)["trials"]
        return [trial for trial in trials if (trial["phase"] == "final") == final]

    def workers(self, count):
        wait_until(lambda: len(self.read("/v1/workers")["workers"]) == count)
        return self.read("/v1/workers")["workers"]


def assert_counted_once(api, job, budget):
    trials = [trial for trial in api.trials(job) if trial["phase"] != "duplicate"]
    assert api.read(f"/v1/jobs/{job}")["progress"]["trials"] == len(trials) == budget
    assert (
        len({str((trial["workload"], sorted(trial["config"].items()))) for trial in trials})
        == budget
    )
