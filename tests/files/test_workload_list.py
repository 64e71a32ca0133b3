import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests.support import run_tuner, workload_list
from tuner.files.workload_list import MAX_CHARACTERS, MAX_WORKLOADS

WORKLOADS = [tuner.Workload.from_dict(item) for item in workload_list("must_work")]
LISTS = [("", "x", ""), ("(", ", ", ")"), ("[", ",", "]"), ("", " \u00d7 ", "")]
CONV = "op,input,out_channels,kernel,padding\ngroup_conv2d,"


@pytest.fixture
def read(tmp_path):
    def read(content, name="layers.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tuner.read_workloads(path)

    return read


@st.composite
def saved(draw):
    """Some workloads, and a file's name and bytes as somebody might have saved them."""
    label = st.text("abc é€ 019,;=\"'", min_size=1).filter(lambda text: text == text.strip())
    rows = [
        workload.to_dict() | {"name": draw(label)}
        for workload in draw(st.lists(st.sampled_from(WORKLOADS), min_size=1, max_size=4))
    ]
    form, case = draw(st.sampled_from(["json", "jsonl", "csv"])), draw(st.sampled_from("ltu"))
    recase = {"l": str.lower, "t": str.title, "u": str.upper}[case]

    def spell(name, value):
        if name == "name":
            return value
        if isinstance(value, list) and len(value) > 1:
            opening, between, closing = draw(st.sampled_from(LISTS))
            return opening + between.join(map(str, value)) + closing
        if type(value) is int:
            return draw(st.sampled_from([value, float(value), f" {value} "]))
        return recase(value) if isinstance(value, str) else value

    spelt = [{recase(name): spell(name, value) for name, value in row.items()} for row in rows]
    if form == "csv":
        text = io.StringIO(newline="")
        text.write(draw(st.sampled_from(["", "Layers, March\n\n", '[draft] "a\n', "sep=;\n"])))
        headings = draw(st.permutations(sorted({name for row in spelt for name in row})))
        delimiter = draw(st.sampled_from(",;\t"))
        table = csv.DictWriter(text, headings, delimiter=delimiter, lineterminator="\n")
        table.writeheader()
        for row in spelt:
            table.writerows([row, *[{}] * draw(st.integers(0, 1))])
        text = text.getvalue()
    elif form == "jsonl":
        text = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in spelt)
    else:
        text = json.dumps(spelt, indent=1, ensure_ascii=False)
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]))
    return rows, f"layers.{form}", text.encode(encoding)


@settings(max_examples=200)
@given(saved())
def test_list_reads_the_same_however_it_was_saved(read, example):
    rows, name, content = example
    assert [workload.to_dict() for workload in read(content, name)] == rows


@settings(max_examples=200)
@given(saved(), st.data())
def test_damaged_file_is_read_or_refused_in_one_line(read, example, data):
    _, name, content = example
    start = data.draw(st.integers(0, len(content)))
    end = start + data.draw(st.integers(0, 4))
    damage = data.draw(
        st.binary(max_size=3) | st.text('[]{}(),;"\n.x-', max_size=3).map(str.encode)
    )
    try:
        outcome = read(content[:start] + damage + content[end:], name)
    except tuner.InputError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or (name in outcome and outcome.isprintable())


@pytest.mark.parametrize("number", ['"1,024"', "1\xa0024", "1024.0", '"1024,00"', "1.024E+03"])
def test_count_may_be_formatted_by_a_spreadsheet(read, number):
    assert read(f"op,m,n,k\ndense,1,{number},8")[0].n == 1024


def test_list_in_brackets_needs_no_quotes(read):
    (conv,) = read(CONV + "(1, 4, 9, 9),8,[3, 5],same")
    assert (conv.input, conv.kernel, conv.padding) == ((1, 4, 9, 9), (3, 5), (1, 2, 1, 2))


def test_null_leaves_a_field_out_and_a_request_body_is_a_list(read):
    body = '{"workloads": [{"op": "dense", "m": 1, "n": 2, "k": 3, "bias": null, "input": null}]}'
    assert read(body, "job") == [tuner.Workload("dense", m=1, n=2, k=3)]


def test_notes_are_passed_over_and_numbers_may_be_text(read):
    pool = '{"op": "adaptive_avg_pool", "input": ["1", "4", 9], "output_size": "3", "Notes": "n/a"}'
    assert read(pool, "a.json") == [
        tuner.Workload("adaptive_avg_pool", input=[1, 4, 9], output_size=3)
    ]


BAD = [
    ("a.json", '[\n{"op": dense}]', "not valid JSON: .* at line 2, column 8"),
    ("a.json", "[]", "lists no workloads"),
    ("a.json", "", "lists no workloads"),
    (
        "a.json",
        '[{"op": "dense", "m": 1, "n": 1, "k": 1}, {"op": "dense"}]',
        "workload 2: m: is req",
    ),
    ("a.json", '{"op": "dense", "m": 1, "M": 2}', "m: is given twice"),
    ("a.json", "[7]", "workload 1: must be an object, not 7"),
    ("a.json", b"\x89PNG\r\n\x1a\n\0\0", "not a text file"),
    ("a.json", "[" * 100_000, "nested more than 16 deep"),
    ("a.json", '{"op": ' + "[" * 17 + "]" * 17 + "}", "nested more than 16 deep"),
    ("a.json", '{"m": ' + "9" * 5000 + "}", "number too long"),
    ("a.jsonl", '\n\n{"op": "dence"}', "line 3: op: unknown op 'dence'; did you mean 'dense'"),
    ("a.csv", "m,n,k\n1,2,3", "column named op"),
    ("a.csv", "Title\nop,m,n,k\n\ndense,1,1.000,3", "row 4: n: is ambiguous; write 1 or 1000"),
    ("a.csv", 'op,m,n,k\ndense,1,"2,000",3', "row 2: n: is ambiguous; write 2 or 2000"),
    ("a.csv", 'op,m,n,k,notes\ndense,1,2,3,"big\ndense,4,5,6,', "row 2: .*quotation marks"),
    ("a.csv", 'op,m,n,k,notes\ndense,1,2,3,"\ndense,4,5,6,"', "row 2: notes: runs into the next"),
    ("a.csv", "op,m,n,k,notes\ndense,1,024,768,768", "n: 024 looks like the end of a number"),
    ("a.csv", "op;m;n;k\ndense;128,500;2;3", "m: is ambiguous"),
    ("a.csv", "op,m,n,k\ndense,64 128,2,3", "m: must be a whole number"),
    ("a.csv", "op,m,n,k\ndense,1.5,2,3", "row 2: m: must be a whole number, not 1.5"),
    ("a.csv", "op,m,n,k,bais\ndense,1,2,3,true", "row 2: bais: .* did you mean 'bias'"),
    ("a.csv", "op,m,n,k,\ndense,1,2,3,4", "row 2: '4' is in a column with no heading"),
    ("a.csv", CONV + "1x4x9x9,8,3,5,", "row 2: has 6 cells under 5 headings"),
    ("a.csv", (CONV + "1x4x9x9,8,3,").replace(",", ";") + "1,0", "padding: '1,0' may be one"),
    ("a.csv", "op,m\n" + "dense,1\n" * (MAX_WORKLOADS + 1), "more than 20,000 workloads"),
    ("a.json", " \n" * MAX_CHARACTERS, "over 5,000,000 characters"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_file_is_named_with_its_fault(read, name, content, message):
    with pytest.raises(tuner.InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_table_is_tuned_from_python_and_looked_up_by_the_command(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text("Name;Op;M;N;K\n007;Dense;2;8;8\n")
    (result,) = tuner.tune(path, trials=1)
    (schedule,) = json.loads(run_tuner("best", path, "--strict", "--json").stdout)
    assert (schedule["workload"]["name"], schedule["config"]) == ("007", result.config)
