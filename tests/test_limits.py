"""Input beyond a stated limit is refused at once, in a process with little memory and time."""

import gzip
import resource
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import probegate
from probegate.probes import limits
from tests import children
from tests.studies import model_study, write_csv

SPARE_BYTES, CPU_SECONDS = 2 << 30, 60
ROW = b"a,1\n"


def run_capped(study, answer):
    status = Path("/proc/self/status").read_text()
    in_use = 1024 * int(status.partition("VmData:")[2].split()[0])
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    try:
        answer.write_text(probegate.run(study, cache=study.parent / "cache").claims[0].verdict)
    except probegate.StudyError as error:
        answer.write_text(str(error))


def huge_file(folder):
    with (folder / "data.csv").open("wb") as stream:
        stream.truncate(50 * limits.FILE_BYTES)  # sparse, so it takes no disk


def huge_once_unpacked(folder):
    (folder / "data.csv.gz").write_bytes(gzip.compress(ROW * (1 << 22)) * 1000)
    return "data.csv", "data.csv.gz"


def huge_workbook(folder):
    with (
        zipfile.ZipFile(folder / "data.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as member,
    ):
        member.write(bytes(limits.DOCUMENT_BYTES + 1))
    return "data.csv", "data.xlsx"


def huge_document(folder):
    content = gzip.compress(b"[") + gzip.compress(b"{}," * (1 << 20)) * 90
    (folder / "data.json.gz").write_bytes(content)
    return "data.csv", "data.json.gz"


def many_rows(folder):
    (folder / "data.csv").write_bytes(b"text,label\n" + ROW * 100 * limits.STUDY_ROWS)


def many_rows_of_parquet(folder):
    column = pyarrow.repeat("a", limits.FILE_ROWS + 1)
    pyarrow.parquet.write_table(
        pyarrow.table([column] * 2, ["text", "label"]), folder / "x.parquet"
    )
    return '"data.csv"', '"x.parquet"\nlimit = 10'


def prompts_of(*lengths):
    def write(folder):
        texts = ["a b " * (length // 4) for length in lengths]
        write_csv(folder / "data.csv", text=texts, label=[i % 2 for i in range(len(texts))])

    return write


def many_resamples(folder):
    prompts_of(*[4] * 30_000)(folder)
    return "resamples = 1000", "resamples = 100000"


def runaway_regex(folder):
    return 'label = "label"', '[labels]\nbehaviour = "(?s)(.*.*.*.*.*.*.*){9}(?<!.)\\\\1."'


STEERS = '[claims.s]\nkind = "steers"\nlayer = 1\ntarget = "I"\nprompts = 10000\n'


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="the caps need Linux")
@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda folder: None, "pass"),
        (huge_file, "data.csv is larger than the limit of 1,024 MiB"),
        (huge_once_unpacked, "data.csv.gz is larger than the limit of 1,024 MiB"),
        (huge_workbook, "limit of 256 MiB; save the sheet as CSV"),
        (huge_document, "limit of 256 MiB; save it as JSON Lines"),
        (many_rows, "a study holds at most 200,000 rows"),
        (many_rows_of_parquet, "a file holds at most 5,000,000 rows"),
        (prompts_of(8, 3_000_000), "line 3: the prompt has 3,000,000 characters"),
        (prompts_of(8, 50_000_000), "line 3: a quote is not closed, or a cell is over 2,000,000"),
        (prompts_of(*[1_000_000] * 101), "line 102: by here the prompts pass a study's limit"),
        (prompts_of(*[500_000] * 100), "tokens, and the model's context holds 512"),
        (many_resamples, "with 30,000 rows, resamples is limited to 66,666"),
        (lambda _: ("= 99", "= 1000000"), "permutations: Input should be less than or equal to"),
        (
            lambda _: ("[claims.d]", f"{STEERS}random_directions = 10000\n[claims.d]"),
            "trials, and the limit is 5,000,000",
        ),
        (
            lambda _: ("[claims.d]", "[labels]\nmax_new_tokens = 1000000\n[claims.d]"),
            "max_new_tokens: Input should be less than or equal to 32768",
        ),
        (runaway_regex, "the regex took over 1 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named_within_the_caps(prepare, message, tiny_llama, tmp_path):
    study = model_study(tmp_path, tiny_llama)
    study.write_text(study.read_text().replace(*prepare(tmp_path) or ("", "")))
    assert children.exit_status(children.start(run_capped, study, tmp_path / "answer")) == 0
    assert message in (tmp_path / "answer").read_text()
    for file in tmp_path.glob("data.*"):
        file.unlink()
