"""`tuner.bench` and `tuner bench`, on models and workloads."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import tests.plugins.faulty  # noqa: F401 - registers the op `double`
import tuner
from tests.compiler.graphs import graph_of, random
from tests.support import ROOT, run_python, run_tuner

DENSE = tuner.Workload("dense", m=4, n=16, k=8)
CONV = {"op": "group_conv2d", "out_channels": 8, "kernel": 3, "padding": 1, "bias": True}
NHWC = CONV | {"input": [1, 6, 6, 8], "layout": "NHWC"}
WORKLOADS = [
    *({"op": "dense", "m": 4, "n": 16, "k": 8, "activation": name} for name in ("gelu", "silu")),
    CONV | {"input": [1, 8, 6, 6], "groups": 2, "activation": "relu"},
    NHWC | {"activation": "relu6"},
    {"op": "dense", "m": 4, "n": 16, "k": 8, "residual": True},
    NHWC | {"residual": True, "activation": "relu"},
    {"op": "adaptive_max_pool", "input": [1, 13, 13, 8], "output_size": 6, "layout": "NHWC"},
]


def doubling(*behaviours):
    return graph_of(lambda apply, x: apply("double", x, behaviours=behaviours), x=[64])


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_model_with_integer_inputs_agrees_with_a_peer(encoder, target, db, peer):
    if not find_spec(peer):
        pytest.skip(f"needs {peer}")
    result = tuner.bench(encoder, target, against=peer, shapes={"ids": [2, 9]})
    assert result.shapes == {"ids": (2, 9), "mask": (2, 9)}
    assert result.differences == pytest.approx({"untuned": 0, peer: 0}, abs=1e-5)
    assert result.ratio == getattr(result, peer) / result.tuned == result.to_dict()["ratio"]
    assert [node.workload.op for node in result.nodes][::3] == ["tuner.gather", "dense"]
    assert sum(node.share for node in result.nodes) == pytest.approx(1)
    assert all(node.seconds > 0 and node.limit_seconds > 0 for node in result.nodes)
    assert not db.exists()


def test_model_is_timed_at_each_size_given_or_on_the_callers_inputs(encoder, target):
    results = tuner.bench(onnx.load(encoder), target, against="onnxruntime", sizes=[2, 5])
    assert [result.shapes["ids"] for result in results] == [(2, 2), (5, 5)]
    inputs = {"ids": np.arange(6).reshape(2, 3), "mask": np.ones((2, 3), np.int32)}
    assert tuner.bench(encoder, target, against=[], inputs=inputs).nodes[-1].workload.m == 6
    with pytest.raises(tuner.ArrayError, match="ids"):
        tuner.bench(encoder, target, against=[], inputs=inputs | {"ids": np.full((2, 3), 50)})


def test_lock_file_gives_the_schedules_and_the_shapes(encoder, target, tmp_path, db):
    shapes, lock = {"ids": [2, 9]}, tmp_path / "encoder.lock"
    tuner.tune(encoder, target, trials=2, shapes=shapes)
    tuner.compile(encoder, target, shapes=shapes).write_lock(lock)
    db.unlink()
    result = tuner.bench(encoder, target, against=[], lock=lock, strict=True)
    assert (result.shapes["mask"], result.nodes[-1].source) == ((2, 9), "exact")


def test_time_goes_to_the_node_that_spent_it(target):
    def network(apply, x):
        first = apply("double", x, behaviours=("fine",), name="first")
        slow = apply("double", first, behaviours=("slow",), name="slow")
        return apply("double", slow, behaviours=("fine",), name="last")

    model = tuner.compile(graph_of(network, x=[64]), target)
    profiles = [model.profile(random(64)) for _ in range(20)]
    least = {times[0].node: min(t.seconds for t in times) for times in zip(*profiles, strict=True)}
    assert list(least) == ["first", "slow", "last"]
    assert max(least, key=least.get) == "slow"  # it repeats its loop 2,000 times


def test_graph_has_no_peers_and_its_numpy_nodes_are_timed_too(target):
    graph = graph_of(lambda apply, x: apply("exp", apply("power", 1.5, x)), x=[4, 8])
    result = tuner.bench(graph, target)
    assert [node.source for node in result.nodes] == ["reference", "generated"]
    assert (result.peers, result.ratio, result.onnxruntime) == ({}, None, None)
    assert "needs an ONNX model" in result.skipped["onnxruntime"]
    with pytest.raises(tuner.TunerError, match="ONNX Runtime cannot run: it needs an ONNX model"):
        tuner.bench(graph, target, against="onnxruntime")


@pytest.mark.slow("starts many processes")
def test_outputs_that_differ_give_a_warning(target):
    workload = tuner.Workload("double", behaviours=("wrong", "fine"))
    tuner.tune(workload, target, trials=2)
    with pytest.warns(tuner.TunerWarning, match="differ from those of untuned by 0.33"):
        tuner.bench(doubling("wrong", "fine"), target)
    with pytest.raises(tuner.CompileError, match=r"the untuned kernel .* is wrong"):
        tuner.bench(workload, target, against=[])


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize("peer", ["onnxruntime", "openvino", "pytorch", "onednn"])
def test_peer_computes_each_kind_of_workload(target, peer):
    if not find_spec("torch" if peer in ("pytorch", "onednn") else peer):
        pytest.skip(f"needs {peer}")
    for result in tuner.bench(WORKLOADS[: 4 if peer == "onednn" else None], target, against=peer):
        assert list(result.peers) == [peer]
        assert result.differences[peer] < 1e-5


def test_workload_with_a_run_time_size_gives_a_result_for_each_typical_one(target):
    workload = tuner.Workload("dense", m="?", n=8, k=8, sizes=[2, 3])
    assert [r.shapes["x"] for r in tuner.bench(workload, target, against=[])] == [(2, 8), (3, 8)]


def test_peer_that_is_not_installed_is_reported_unless_it_was_named(encoder, target, monkeypatch):
    monkeypatch.setattr("tuner.benchmarking.peers.lineup.find_spec", lambda name: None)
    assert "pip install --no-deps openvino" in tuner.bench(encoder, target).skipped["openvino"]
    with pytest.raises(tuner.TunerError, match="OpenVINO cannot run: openvino is not installed"):
        tuner.bench(DENSE, target, against=["openvino"])


def test_openvino_is_imported_without_what_sends_telemetry():
    if not find_spec("openvino"):
        pytest.skip("needs openvino")
    script = (
        "import sys; from tuner.benchmarking.peers.open_vino import import_openvino\n"
        "import_openvino().Core()\n"
        "print([name for name in sys.modules if 'telemetry' in name or '.ovc' in name])"
    )
    assert run_python("-c", script).stdout == "[]\n"


@pytest.mark.slow("starts many processes")
def test_command_prints_narrow_tables_with_totals(encoder):
    result = run_tuner("bench", encoder, "--threads", 1, "--against", "onnxruntime")
    lines = result.stdout.splitlines()
    assert result.returncode == 0, result.stderr
    assert max(map(len, lines)) <= 100
    assert {"project", "total", "tuned", "untuned", "ONNX"} <= {*(s.split(" ")[0] for s in lines)}
    assert "1 of 1 kernels have not been tuned; run `tuner tune`" in lines


@pytest.mark.slow("starts many processes")
def test_command_takes_a_plug_in_with_two_outputs():
    flags = ["--plugin", ROOT / "examples" / "plugin.py", "--against", "none", "--json"]
    result = json.loads(run_tuner("bench", "gated_pair", "rows=4", "width=20", *flags).stdout)
    assert [(node["op"], node["seconds"]) for node in result["nodes"]] == [
        ("gated_pair", result["tuned"])
    ]


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "cuda"], "runs on this machine's CPU"),
        (["--against", "onxruntime"], "did you mean 'onnxruntime'"),
        (["--against", "pytorch"], "not for a model"),
        (["--threads", "1000"], "cannot time 1000 threads"),
        (["--shape", "idz=1,2"], "did you mean 'ids'"),
        (["--inputs", __file__], "is not a file of arrays"),
        (["other.onnx"], "give one model"),
    ],
)
def test_mistake_gets_one_line(encoder, arguments, message):
    result = run_tuner("bench", encoder, *arguments)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert message in line
