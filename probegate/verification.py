"""Is a report complete, green, and made from the files as they are now?"""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from probegate.checks import registry
from probegate.deciding_code import changes_in_code, rules_version
from probegate.input_files import other_file_hashes
from probegate.probes.errors import StudyError
from probegate.probes.files import fetch, file_hash
from probegate.probes.models.locating import locate_model
from probegate.probes.records import ModelRecord, Provenance
from probegate.probes.study.loading import LoadedStudy, variants_of
from probegate.probes.study.privacy import absolute_paths, without_paths
from probegate.probes.study.registration import changes_since
from probegate.probes.study.schema import ModelSection
from probegate.probes.verdicts import ClaimResult, Report, judge_claim
from probegate.reports.files import JSON_NAME, LATEX_NAME
from probegate.reports.latex import render_latex


def read_report(folder: Path) -> Report:
    try:
        return Report.model_validate_json((folder / JSON_NAME).read_bytes())
    except OSError as error:
        raise StudyError(
            f"there is no {JSON_NAME} in {folder}: no run has finished there"
        ) from error
    except ValidationError as error:
        raise StudyError(f"{folder / JSON_NAME} is not a probegate report") from error


def problems_with(report: Report, folder: Path, model: str | None = None) -> list[str]:
    """`model` stands in for the studies' own, as --probe-model did in the run."""
    problems = [] if report.claims else ["the report holds no claim"]
    problems += [
        f"claim {claim.study}/{claim.key} is not green: {judged.verdict}. {judged.reason}"
        for claim in report.claims
        if not (judged := _judged_again(claim)).green
    ]
    problems += [
        f"{study.get('study')}: the report was made under other rules than this probegate's, and "
        "needs a new run"
        for study in report.provenance
        if study.get("rules") != rules_version()
    ]
    if problems:
        return problems
    if {claim.study for claim in report.claims} != {
        study.get("study") for study in report.provenance
    }:
        return ["the report does not say how all of its claims were run"]
    for record in report.provenance:
        try:
            if record["study_file"] is None:
                raise StudyError("it was given as a dict, so there is no file to compare it with")
            file = registry.load_study(folder / record["study_file"])
            variant = variants_of(file).get(record.get("variant"), file)
            changes = [*_gaps(report, record, file), *_changes(record, variant, model)]
        except StudyError as error:
            changes = [str(error)]
        except KeyError as error:
            changes = [f"the report lacks {error}"]
        problems += [f"{record['study']}: {change}" for change in changes]
    latex = folder / LATEX_NAME
    if not problems and (not latex.is_file() or latex.read_text("utf-8") != render_latex(report)):
        problems.append(f"{LATEX_NAME} is missing, or does not match {JSON_NAME}")
    return list(dict.fromkeys(problems))


def _judged_again(claim: ClaimResult) -> ClaimResult:
    return judge_claim(claim, {check.name: check for check in claim.checks})


def _gaps(report: Report, record: Provenance, file: LoadedStudy) -> Iterator[str]:
    """Of the whole study, so that no variant can be missing from its report."""
    own = [claim for claim in report.claims if claim.study == record["study"]]
    reported = {(claim.id, claim.variant): claim for claim in own}
    described = [
        each.get("variant") for each in report.provenance if each["study"] == record["study"]
    ]
    for variant, each in variants_of(file).items():
        for name, claim in each.claims().items():
            found = reported.get((name, variant))
            if found is None or not {variant, *claim.other_variants()} <= set(described):
                yield f"claim {name}{f'/{variant}' * bool(variant)} is not in the report"
            elif absent := set(registry.checks_for(file, claim)) - set(found.required_checks):
                yield f"claim {found.key} has not met the check {min(absent)}"


def _changes(record: Provenance, file: LoadedStudy, model: str | None) -> Iterator[str]:
    study, settings = file.study, file.settings()
    if changed := changes_since(record["settings"], settings, file):
        yield from changed
        return
    for source, recorded in zip(study.data, record["data"], strict=True):
        if fetch(source.path, file.folder, records=source.records).sha256 != recorded["sha256"]:
            yield f"the data in {recorded['path']} has changed"
    hashes = without_paths(other_file_hashes(file), absolute_paths(settings))
    changed_files = list(_changed_files("", record["files"], hashes))
    yield from dict.fromkeys([*changed_files, *changes_in_code(record["code"], file)])
    if study.model is None and model is not None:
        yield "--probe-model cannot apply: this study has [activations], no [model]"
    if study.model is not None:
        section, folder = study.model.replaced_by(model, file.folder)
        name = without_paths(section.name, absolute_paths({"name": section.name}))
        if name != record["model"]["name"]:
            yield (
                f"the report was made on model {record['model']['name']!r}, not on "
                f"{section.name!r}. If that is meant, pass the same --probe-model to verify"
            )
        else:
            yield from _model_changes(record["model"], section, folder)
    if "labels" in record and (judge := record["labels"]["judge"]) and study.labels.judge:
        yield from _model_changes(judge, ModelSection(name=study.labels.judge), file.folder)


def _model_changes(recorded: ModelRecord, section: ModelSection, folder: Path) -> Iterator[str]:
    files = locate_model(section, folder)
    if files.commit != recorded["revision"]:
        yield f"model {section.name} was at {recorded['revision']}, and is now at {files.commit}"
    else:
        base = absolute_paths({"name": files.base and files.base.name})
        hashes = without_paths(files.hashes(file_hash, recorded["files"]), base)
        yield from _changed_files(f"model {section.name}: ", recorded["files"], hashes)


def _changed_files(owner: str, old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name in sorted(old | new):
        if old.get(name) != new.get(name):
            event = "is gone" if name not in new else "is new" if name not in old else "has changed"
            yield f"{owner}{name} {event}"
