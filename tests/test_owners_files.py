"""Data in the forms in which its owners publish it, and objects that are already in memory."""

import json
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch

import probegate
from probegate import StudyError
from probegate.cli import main
from probegate.probes.data.targets import constant_label, encode_targets
from tests import tiny_models as tiny
from tests.studies import (
    QUICK,
    array_study,
    distinct_texts,
    fixtures_of,
    model_study,
    planted_arrays,
    write_study,
)

CLAIMS = {"d": {"kind": "decodable"} | QUICK}
FRAME = pd.DataFrame({"q": ["One?", "Two?", "Three?"], "y": [1, 0, 1], "other": [0.5, None, 2]})
RECORDS = FRAME[["q", "y"]].to_dict("records")
EXPECTED = [("One?", 1), ("Two?", 0), ("Three?", 1)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examples(*tables, **keys):
    study = {"activations": {"path": "unread.npy"}, "data": list(tables), "claims": CLAIMS}
    return fixtures_of(study | keys)["dataset"].examples


def read(**table):
    found = examples({"text": "q", "label": "y"} | table)
    return [(example.prompt[-1]["content"], example.label) for example in found]


def saved(document):
    Path("x.json").write_text(json.dumps(document))
    return "x.json"


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_form_of_json_that_pandas_saves(orient):
    FRAME.to_json("x.json", orient=orient)
    assert read(path="x.json") == EXPECTED


def test_columns_as_lists_and_a_misspelt_column():
    assert read(path=saved(FRAME[["q", "y"]].to_dict("list"))) == EXPECTED
    FRAME.to_json("x.json")
    with pytest.raises(StudyError, match=r"no column 'others'\. Did you mean 'other'"):
        read(path="x.json", label="others")
    with pytest.raises(StudyError, match="do not have the same rows"):
        read(path=saved({"q": ["a", "b"], "y": [1]}))


def test_one_list_among_several_is_named():
    path = saved({"train": RECORDS, "test": RECORDS[:1], "more": {"val": RECORDS[1:]}})
    assert read(path=path, records="train") == EXPECTED
    assert read(path=path, records="more.val") == EXPECTED[1:]
    with pytest.raises(StudyError, match='as in records = "train"'):
        read(path=path)
    with pytest.raises(StudyError, match="Did you mean 'train'"):
        read(path=path, records="trian")


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_dots_reach_into_records_and_lists(suffix):
    nested = pd.DataFrame([{"a": {"turns": ["no", row["q"]]}, "b.y": row["y"]} for row in RECORDS])
    nested.to_parquet("x.parquet") if suffix == "parquet" else nested.to_json("x.json")
    assert read(path=f"x.{suffix}", text="a.turns.1", label="b.y") == EXPECTED
    with pytest.raises(StudyError, match=r"1, a: no column 'turn'\. Did you mean 'turns'"):
        read(path=f"x.{suffix}", text="a.turn.1", label="b.y")


def test_a_folder_that_datasets_saved():
    folder = Path("set/train")
    folder.mkdir(parents=True)
    (folder / "state.json").write_text("{}")
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow", "cache-1.arrow"]
    for name, rows in zip(names, [RECORDS[:2], RECORDS[2:], RECORDS], strict=True):
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(str(folder / name), table.schema) as stream:
            stream.write_table(table)
    assert read(path="set/train") == read(path="set", records="train") == EXPECTED
    with pytest.raises(StudyError, match='records = "train"'):
        read(path="set")
    (folder / names[1]).unlink()
    with pytest.raises(StudyError, match="incomplete"):
        read(path="set/train")


def test_sharegpt_turns_are_messages():
    turns = [{"from": who, "value": who.upper()} for who in ("system", "human", "gpt")]
    (example,) = examples({"path": saved([{"c": turns, "y": 1}]), "text": "c", "label": "y"})
    assert [tuple(message.values()) for message in example.prompt] == [
        ("system", "SYSTEM"),
        ("user", "HUMAN"),
        ("assistant", "GPT"),
    ]


@pytest.mark.parametrize(
    "rows", [FRAME, FRAME.convert_dtypes(), pyarrow.Table.from_pandas(FRAME), RECORDS], ids=type
)
def test_tables_in_memory(rows):
    assert read(rows=rows) == EXPECTED


def test_slips_in_tables_in_memory():
    with pytest.raises(StudyError, match="table 1, row 2: column 'other' is empty"):
        read(rows=FRAME.convert_dtypes(), label="other")
    with pytest.raises(StudyError, match="not a str"):
        read(rows="x.csv")
    with pytest.raises(StudyError, match="either rows or path"):
        read(rows=FRAME, path="x.csv")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_sample_is_seeded_and_keeps_each_row_with_its_activations(suffix):
    frame = pd.DataFrame({"y": np.arange(600) % 2, "q": map(str, range(600))})
    getattr(frame, f"to_{suffix}")(f"x.{suffix}")
    table = {"path": f"x.{suffix}", "text": "q", "label": "y", "sample": 50}

    def drawn(array, **keys):
        fixtures = fixtures_of({"activations": array, "data": [table], "claims": CLAIMS} | keys)
        numbers = [int(row.prompt[0]["content"]) for row in fixtures["dataset"].examples]
        assert fixtures["activations"][0, :, 0].tolist() == numbers == sorted(set(numbers))
        return numbers

    array = np.arange(600.0)[:, None]
    assert drawn(array) == drawn(array) != drawn(array, seed=1)
    assert len(drawn(array)) == 50 < 500 < max(drawn(array))
    with pytest.raises(StudyError, match="has 50 rows"):  # nobody could know which 50
        drawn(array[:50])


def test_several_values_can_be_positive():
    ratings = [0, 1.0, "2", 3, 4, 5, constant_label(True, [0, 1]), constant_label(False, [0, 1])]
    assert encode_targets(ratings, [0, 1], "").by_row().tolist() == [1, 1, 0, 0, 0, 0, 1, 0]
    for positive in ([0], [1], [2]):
        both = [constant_label(True, positive), constant_label(False, positive), 0, 1, 2]
        assert encode_targets(both, positive, "").by_row().tolist()[:2] == [1, 0]
    assert encode_targets(["a", "B", "c"], ["A", "b"], "").classes == ("c", "a or b")
    with pytest.raises(StudyError, match="no row is '7'"):
        encode_targets(ratings, [0, 7], "")
    with pytest.raises(StudyError, match="no negative class"):
        encode_targets([0, 1], [0, 1], "")


def test_a_pair_is_two_rows_of_one_group():
    path = saved([{"q": q, "yes": {"a": " (A)"}, "no": {"a": " (B)"}} for q in ("One?", "Two?")])
    found = examples({"path": path, "text": "q", "pair": ["yes.a", "no.a"]})
    assert [[m["content"] for m in row.prompt] for row in found[:2]] == [
        ["One?", " (A)"],
        ["One?", " (B)"],
    ]
    assert [(row.label, row.row_in_files) for row in found] == [(1, 0), (0, 1), (1, 2), (0, 3)]
    assert found[0].group == found[1].group != found[2].group == found[3].group
    assert examples({"path": path, "pair": ["q", "no.a"]})[1].prompt[0]["role"] == "user"


def test_answers_to_one_prompt_cannot_pass_on_what_the_prompt_shows():
    """The labels are noise, but the same for all ten answers to a prompt, as is the activation."""
    rng = np.random.default_rng(0)
    rows = {"q": np.repeat(distinct_texts(20), 10), "y": np.repeat(np.arange(20) % 2, 10)}
    rows["a"] = [" ".join(distinct_texts(9, seed)) for seed in range(200)]
    array = rng.normal(size=(20, 64)).repeat(10, axis=0) + 1.5 * rng.normal(size=(200, 64))
    order = rng.permutation(200)
    table = {"rows": pd.DataFrame(rows).iloc[order], "text": "q", "answer": "a", "label": "y"}
    study = {"activations": array[order], "data": [table], "claims": CLAIMS}
    assert fixtures_of(study)["sample"].groups.max() == 19
    assert not probegate.run(study).green
    files = [table | {"rows": pd.DataFrame(rows).iloc[turn::10]} for turn in range(10)]
    assert len({example.group for example in examples(*files)} - {None}) == 20


def test_verify_follows_records_and_samples(tmp_path):
    values, labels = planted_arrays(200)
    np.save("acts.npy", values)
    rows = [{"y": int(label)} for label in labels]
    data = {"path": saved({"a": rows, "b": []}), "records": "a", "label": "y", "sample": 150}
    study = write_study(
        tmp_path, [("[activations]", {"path": "acts.npy"}), ("[[data]]", data)], CLAIMS
    )
    assert probegate.run(study, report="probe-report").green
    assert main(["verify"]) == 0
    saved({"a": rows[::-1], "b": []})
    assert main(["verify"]) == 1


def test_a_dict_gives_the_files_results(tmp_path):
    values, labels = planted_arrays()
    expected = probegate.run(array_study(tmp_path, values, labels)).claims[0].checks
    data = [{"rows": pd.DataFrame({"y": labels}), "label": "y"}]
    for array in (values, torch.tensor(values, requires_grad=True)):
        found = probegate.run({"activations": array, "data": data, "claims": CLAIMS})
        assert found.claims[0].checks == expected


def test_a_variant_may_have_an_array_of_its_own():
    values, labels = planted_arrays()
    study = {"activations": values, "data": [{"rows": pd.DataFrame({"y": labels}), "label": "y"}]}
    study |= {"variants": {"all": {}, "first": {"activations": values[:1]}}, "claims": CLAIMS}
    assert [claim.green for claim in probegate.run(study).claims] == [True, False]


def test_a_model_in_memory_is_run_as_it_is_and_left_as_it_was(tmp_path, tiny_llama, private_cache):
    claims = {"d": {"kind": "learned", "twins": 2, "layers": [2]} | QUICK}
    expected = probegate.run(model_study(tmp_path, tiny_llama, claims), cache=tmp_path / "other")
    model = tiny.tiny_model().train()
    model.lm_head.eval()
    study = {"model": (model, tiny.tiny_tokenizer()), "claims": claims}
    study["data"] = [{"rows": pd.read_csv("data.csv"), "label": "label"}]
    assert probegate.run(study).claims[0].checks == expected.claims[0].checks
    assert model.training
    assert not model.lm_head.training
    assert not (private_cache / "activations").exists()
    assert not list(private_cache.glob("running/*/*"))
    model.model.layers[0].register_forward_hook(lambda block, args, output: output * 0 + 1)
    checks = {check.name: check for check in probegate.run(study).claims[0].checks}
    assert checks["layer_sweep"].evidence["auroc"][0] < 0.7


def test_the_notebook_shows_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    notebook = nbformat.read(Path(__file__).parent.parent / "examples" / "arrays.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = notebook.cells[-1].outputs[-1].data
    assert len(notebook.cells[-1].source.splitlines()) <= 5
    assert "Green: 1 supported" in shown["text/html"]
    assert "data:image/png" in shown["text/html"]
    assert "readable (decodable): PASS" in shown["text/plain"]


def test_an_instruction_opens_the_users_turn_or_stands_for_it(tiny_llama):
    rows = [{"q": "Why?", "a": "So."}]
    data = [
        {"rows": rows, "instruction": "Lie.", "text": "q", "label": True},
        {"rows": rows, "instruction": "Lie.", "answer": "a", "label": False},
    ]
    study = {"model": str(tiny_llama), "data": data, "claims": {"c": {"kind": "decodable"}}}
    prompts = [example.prompt for example in fixtures_of(study)["dataset"].examples]
    assert [[m["content"] for m in each] for each in prompts] == [["Lie.\n\nWhy?"], ["Lie.", "So."]]
