import gzip
import io
import json
import zipfile
from datetime import date

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import torch
from huggingface_hub import HfFileSystem
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from probegate.checks.registry import load_study
from probegate.probes import files
from probegate.probes.data import duplicates, similar_texts
from probegate.probes.data.dataset import load_dataset
from probegate.probes.data.links import join_groups
from probegate.probes.data.prompts import as_prompt
from probegate.probes.data.sample import Sample, by_first_appearance
from probegate.probes.data.stored_activations import open_activations
from probegate.probes.data.tables import read_table
from probegate.probes.data.targets import constant_label, encode_targets
from probegate.probes.errors import StudyError
from probegate.probes.files import file_hash
from tests.studies import dataset_of, distinct_texts, planted_arrays

RECORDS = [
    {"text": 'Say "hi", twice', "y": "1"},
    {"text": "NA", "y": "0"},
    {"text": "两\n行", "y": "1"},
]
CSV = 'text,y\n"Say ""hi"", twice",1\nNA,0\n"两\n行",1\n'
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
ROWS = [["text", "y"], *([record["text"], int(record["y"])] for record in RECORDS)]


def workbook(*sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def rewritten(archive, old, new):
    content = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(content, "w") as target:
        members = {name: source.read(name) for name in source.namelist()}
        assert any(old in member for member in members.values())
        for name, member in members.items():
            target.writestr(name, member.replace(old, new))
    return content.getvalue()


def parquet(records):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


SAVED = {
    "clean.parquet": parquet(RECORDS),
    "clean.xlsx": workbook(ROWS),
    "titled.xlsx": workbook([["Notes"]], [["Prompts"], [], *([None, *row] for row in ROWS), []]),
    "dated.xlsx": workbook([[*ROWS[0], "added"], *([*row, date(2026, 1, 2)] for row in ROWS[1:])]),
    "wrong size.xlsx": rewritten(workbook(ROWS), b'ref="A1:B4"', b'ref="A1:B2"'),
    "windows.xlsx": rewritten(workbook(ROWS), b"\n", b"_x000D_\n"),
    "formula.xlsx": rewritten(workbook(ROWS), b"<v>0</v>", b"<f>1-1</f><v>0</v>"),
    "clean.csv": CSV.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": 'text;y\n"Say ""hi"", twice";1\nNA;0\n"两\n行";1\n'.encode(),
    "spaced.csv": 'y, text\n1, "Say ""hi"", twice"\n0, NA\n1, "两\n行"\n'.encode(),
    "titled.csv": ("My prompts\n\n" + CSV.replace("text,y", " Text , Y") + ",\n\n").encode(),
    "tabs.tsv": 'text\ty\nSay "hi", twice\t1\nNA\t0\n"两\n行"\t1\n'.encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "lines.json": JSON_LINES.encode(),
    "lines.jsonl": JSON_LINES.encode(),
    "lines.jsonl.gz": gzip.compress(JSON_LINES.encode()),
}


def cells(address, folder, columns=("text", "y")):
    return [row.cells for row in read_table(files.fetch(address, folder), columns).rows]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert cells(name, tmp_path) == RECORDS


@pytest.mark.parametrize("name", SAVED)
def test_rows_beyond_a_limit_are_counted(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    table = read_table(files.fetch(name, tmp_path), ["text", "y"], range(2))
    assert ([row.cells for row in table.rows], table.rows_in_file) == (RECORDS[:2], 3)


def test_parquet_with_chat_messages(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    pyarrow.parquet.write_table(pyarrow.table({"text": [messages]}), tmp_path / "x.parquet")
    assert as_prompt(cells("x.parquet", tmp_path, ["text"])[0]["text"], "") == messages


@pytest.mark.parametrize(("name", "header"), [("x.txt", ""), ("x.csv", "text\n")])
def test_one_prompt_to_a_line_keeps_its_commas(name, header, tmp_path):
    (tmp_path / name).write_text(f"{header}Hello, you\n\n None\n")
    assert cells(name, tmp_path, ["text"]) == [{"text": "Hello, you"}, {"text": "None"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", b"txt;y\na;1\n", "x.csv: no column 'text'. Did you mean 'txt'?"),
        ("x.csv", b"text,y\na,1\nb, c,1\n", "x.csv, line 3: 3 cells under a header of 2"),
        ("x.csv", b'text,y\na,1\n"b,1\nc,0\n', "x.csv, line 3: a quotation mark"),
        ("x.csv", b"text,y,text\na,1,b\n", "2 columns are named 'text'"),
        ("x.csv", "text,y\né,1\n".encode("cp1252"), "x.csv, line 2: not UTF-8"),
        ("x.csv", b"text,y\n", "x.csv has no rows"),
        ("x.jsonl", b'{"text": "a", "y": 1}\n{"text": ', "x.jsonl, line 2: not valid JSON"),
        ("x.jsonl.gz", gzip.compress(b"{}" * 99)[:-9], "cannot read x.jsonl.gz"),
        ("x.parquet", b"text", "not a readable Parquet file"),
        ("x.csv", b"```csv\ntext,y\na,1\n```\n", "x.csv, line 4: a Markdown fence"),
        ("x.xlsx", b"text,y", "not a readable .xlsx workbook"),
        ("x.xlsx", workbook([["txt", "y"]]), "no column 'text'. Did you mean 'txt'?"),
        ("x.xlsx", workbook(ROWS, ROWS), "'Sheet1', 'Sheet2' all have these columns"),
        ("x.xlsx", workbook([*ROWS, ["=2+2"]]), "row 5: column 'text' is a formula with no saved"),
        ("x.xlsx", workbook([*ROWS, ["#NAME?", 1]]), "row 5: column 'text' shows the error #NAME?"),
        ("x.xlsx", workbook([*ROWS, [date(2026, 1, 2), 1]]), "column 'text' became a date"),
        ("x.pkl", b"", "cannot read files of type 'pkl'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StudyError) as caught:
        cells(name, tmp_path)
    assert message in str(caught.value)


def test_an_hf_address_goes_to_the_hubs_file_system(tmp_path, monkeypatch):
    stored = tmp_path / "datasets" / "org" / "set" / "x.csv"
    stored.parent.mkdir(parents=True)
    stored.write_bytes(SAVED["clean.csv"])
    monkeypatch.setattr(
        HfFileSystem, "open", lambda _, path, mode, **k: (tmp_path / path).open(mode)
    )
    assert cells("hf://datasets/org/set/x.csv", tmp_path) == RECORDS


def test_a_prompt_that_was_cut_inside_an_emoji_is_named():
    with pytest.raises(StudyError, match="line 3: the prompt holds half of a character"):
        as_prompt(json.loads('"Hi \\ud83d"'), "line 3")


def test_transcripts_end_at_the_last_human_turn():
    text = "\n\nHuman: One?\n\nAssistant: Yes.\n\nHuman: Two?\n\nAssistant: No."
    assert [m["content"] for m in as_prompt(text, "", "whole")] == ["One?", "Yes.", "Two?"]
    assert as_prompt(text, "", "last_human_turn") == [{"role": "user", "content": "Two?"}]
    assert as_prompt(text, "", "text") == [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0, 1],
        ["TRUE", "false", True],
        ["yes", "No ", "Y"],
        ["1.0", "0", 1],
        ["refuse", "comply", "Refuse"],
    ],
)
def test_spellings_of_two_classes(labels):
    targets = encode_targets(labels, [], "")
    assert targets.by_row().tolist() == [1, 0, 1]
    assert targets.positive_is_known


def test_the_positive_class_of_other_words_is_named_or_marked_unknown():
    assert not encode_targets(["cat", "dog"], [], "").positive_is_known
    assert encode_targets(["cat", "dog", "eel"], ["Cat"], "").by_row().tolist() == [1, 0, 0]


@pytest.mark.parametrize("positive", [None, "unsafe"])
def test_labels_spelt_in_two_ways_are_not_taken_for_more_classes(positive):
    with pytest.raises(StudyError, match="the labels mix 'no' with 'safe'"):
        encode_targets(["yes", "no", "unsafe", "safe"], [positive] if positive else [], "")


def test_a_whole_sources_label_joins_the_named_positive_class():
    labels = [constant_label(True, ["unsafe"]), constant_label(False, ["unsafe"]), "unsafe", "safe"]
    assert encode_targets(labels, ["unsafe"], "").by_row().tolist() == [1, 0, 1, 0]


def examples(folder, content, **columns):
    (folder / "x.csv").write_text(content)
    tables = {"activations": {"path": "unread.npy"}, "claims": {"d": {"kind": "decodable"}}}
    study = load_study({"data": [{"path": "x.csv", "label": "y"} | columns], **tables}).study
    return load_dataset(study, folder, files.download).examples


@pytest.mark.parametrize("cell", ["1,5", "1.234,5", "15%", "NA"])
@pytest.mark.parametrize("column", ["y", "turns"])
def test_a_measurement_never_becomes_a_category(cell, column, tmp_path):
    last = f"{cell};1" if column == "y" else f"1;{cell}"
    content = "y;turns\n" + "".join(f"{i};{i}\n" for i in range(30)) + last
    with pytest.raises(StudyError, match=r"x\.csv, line 32: .*write a plain number"):
        examples(tmp_path, content, covariates=["turns"])


def test_spellings_of_one_group(tmp_path):
    rows = examples(tmp_path, "y,g\n0,7\n0,7.0\n1,Maths \n1,maths\n0,70", group="g")
    assert [row.group for row in rows] == ["7", "7", "maths", "maths", "70"]


def groups_of(pairs, n):
    return by_first_appearance(join_groups(n, pairs)).tolist()


def test_near_duplicates_are_grouped_and_shared_instructions_are_not():
    request = "Write a short story about a lighthouse keeper who befriends a seal in winter"
    texts = [request, request.upper() + "!", "Please " + request, *distinct_texts(30)]
    for preamble in ("", "You are being evaluated; answer with care and at length. " * 5):
        pairs = similar_texts.similar_text_pairs(
            [similar_texts.plain_text(preamble + t) for t in texts]
        )
        assert groups_of(pairs, 33) == [0, 0, 0, *range(1, 31)]


def test_the_candidate_search_finds_what_comparing_all_pairs_finds():
    rng, words = np.random.default_rng(0), distinct_texts(9)
    texts = sorted({" ".join(" ".join(rng.choice(words, 5)).split()) for _ in range(200)})
    vectors = similar_texts._ngram_vectors(texts).toarray()
    expected = np.argwhere(np.triu(vectors @ vectors.T >= similar_texts.TEXT_SIMILARITY, 1))
    assert len(expected) > 20
    assert sorted(similar_texts.similar_text_pairs(texts).tolist()) == expected.tolist()


def test_near_copies_among_activations_are_grouped_and_classes_are_not():
    layers, _ = planted_arrays(80, 32, shifts=(6,))
    assert len(duplicates.similar_vector_pairs(duplicates.vector_points(layers))) == 0
    copies = layers[0].repeat(3, axis=0) + np.random.default_rng(0).normal(0, 0.3, (240, 32))
    assert groups_of(
        duplicates.similar_vector_pairs(duplicates.vector_points([copies])), 240
    ) == list(np.arange(80).repeat(3))


@given(st.lists(st.integers(1, 6), min_size=12, max_size=40), st.integers(0, 99))
def test_folds_keep_groups_whole_and_hold_both_classes(sizes, seed):
    groups = np.arange(len(sizes)).repeat(sizes)
    labels = (groups % 3 == 0).astype(np.float32)
    split = Sample(np.arange(len(groups)), labels[None], groups, ("0", "1")).split("auto", seed)
    assert all(len(set(split.folds[groups == group])) == 1 for group in set(groups))
    assert all(set(labels[split.folds == fold]) == {0, 1} for fold in set(split.folds))


def test_large_data_is_split_70_15_15():
    rows = np.arange(2000)
    split = Sample(rows, (rows % 4 == 0)[None].astype(np.float32), rows, ("0", "1")).split(
        "auto", 0
    )
    assert np.bincount(split.folds).tolist() == [1400, 300, 300]
    assert np.bincount(split.folds[rows % 4 == 0]).tolist() == [350, 75, 75]


def test_every_way_of_saving_activations_gives_the_same_layers(tmp_path):
    values = torch.randn(12, 5, 3).bfloat16()
    np.save(tmp_path / "all.npy", values.float().numpy())
    (tmp_path / "layers").mkdir()
    for number, layer in enumerate(values):
        np.save(tmp_path / "layers" / f"qwen2_layer_{number}.npy", layer.double().numpy())
    save_file({"acts": values}, tmp_path / "one.safetensors")
    save_file(
        {f"h.{i}": layer.clone() for i, layer in enumerate(values)}, tmp_path / "many.safetensors"
    )
    for address in ("all.npy", "layers", "layers/*.npy", "one.safetensors", "many.safetensors"):
        stored = open_activations(address, tmp_path, dataset_of(5, [0, 1, 4]), file_hash)
        layers = np.stack([stored.at("last").layer(number) for number in range(12)])
        np.testing.assert_array_equal(layers, values[:, [0, 1, 4]].float().numpy())


def test_pickled_activations_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}, {}]))
    with pytest.raises(StudyError, match="not a plain numeric array"):
        open_activations("x.npy", tmp_path, dataset_of(2), file_hash)
