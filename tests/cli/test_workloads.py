import json

import pytest

import tuner
from tuner.cli.workloads import read_workloads

POOL = tuner.Workload("adaptive_max_pool", input=[1, 3, 8, 9], output_size=[2, 9], name="café")


@pytest.mark.parametrize("shape", ["1,3,8,9", "1x3x8x9", "[1, 3, 8, 9]", "(1,3,8,9)"])
def test_shape_may_be_typed_in_the_usual_ways(shape):
    assert read_workloads(["adaptive_max_pool", f"input={shape}", "output_size=2,null"]) == [POOL]


def test_printed_workload_can_be_typed_back():
    workload = tuner.Workload("dense", m="?", n=2, k=3, bias=True, sizes=[4])
    assert read_workloads(str(workload).split()) == [workload]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_may_be_saved_in_any_unicode_encoding(tmp_path, encoding):
    path = tmp_path / "layers.json"
    path.write_text(
        json.dumps([POOL.to_dict()], ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    (workload,) = read_workloads([str(path)])
    assert (workload, workload.name) == (POOL, "café")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[\n{"op": dense}]', "not valid JSON: .* at line 2, column 8"),
        (b"[]", "lists no workloads"),
        (
            b'[{"op": "dense", "m": 1, "n": 1, "k": 1}, {"op": "dense"}]',
            "workload 2: m: is required",
        ),
        (b'{"op": "dense", "m": 1, "m": 2}', "m: is given twice"),
        (b"\x89PNG\xff\xfe", "not JSON text"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=range(6),
)
def test_bad_file_is_named_with_its_fault(tmp_path, content, message):
    path = tmp_path / "layers.json"
    path.write_bytes(content)
    with pytest.raises(tuner.InputError, match=f"layers.json.*{message}"):
        read_workloads([str(path)])
