"""The `probegate` command. Each subcommand imports only what it needs."""

import argparse
import io
import re
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from probegate.probes.errors import ProbegateError
from probegate.probes.startup import importing_for_good
from probegate.reports.wording import deselected, headline, printable, registration

Command = Callable[[argparse.Namespace], int]
_PYTEST_OPTIONS: dict[str, tuple[str, type]] = {
    "cache": ("DIR", Path),
    "model": ("NAME_OR_DIR", str),
    "device": ("DEVICE", str),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="probegate", description="Studies are run by pytest: pytest path/to/x.study.toml"
    )
    parser.add_argument("--version", action="version", version=version("pytest-probegate"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Command, purpose: str, *shared: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        for option in shared:
            metavar, kind = _PYTEST_OPTIONS[option]
            command.add_argument(
                f"--probe-{option}", metavar=metavar, type=kind, help="as for pytest"
            )
        return command

    add("init", _init, "write a starter study and a CI workflow here")
    lock = add("lock", _lock, "pre-register a study's claims before the first run")
    lock.add_argument("study", type=Path)
    purpose = "fill the cache for a study; shards under torchrun"
    add("prepare", _prepare, purpose, *_PYTEST_OPTIONS).add_argument("study", type=Path)
    purpose = "write a sample of the labels, and those that the probe disputes, for you to check"
    labels = add("labels", _labels, purpose, *_PYTEST_OPTIONS)
    labels.add_argument("study", type=Path)
    labels.add_argument("--output", metavar="CSV", type=Path, help="default: NAME.labels.csv")
    labels.add_argument("--sample", metavar="N", type=_count, default=60, help="default: 60")
    labels.add_argument("--disputed", metavar="N", type=_count, default=20, help="default: 20")
    verify = add("verify", _verify, "is a report green, and made from today's files?", "model")
    verify.add_argument("folder", metavar="DIR", type=Path, nargs="?", default="probe-report")
    purpose = "compare capture, labels and steering on a model with plain forward passes"
    check = add("check-model", _check_model, purpose, "device", "cache")
    check.add_argument("model", help="a hub name, a folder, or a study file for its [model] table")
    check.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    add("cache", _cache, "show what the cache holds, or prune it", "cache").add_argument(
        "--prune",
        metavar="DAYS",
        nargs="?",
        type=_days,
        const=30.0,
        help="remove what no run has used for so many days (default 30; 0 removes everything)",
    )
    return parser


def _days(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of rows")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, in an ASCII locale
    try:
        return int(options.run(options))
    except (ProbegateError, OSError) as error:
        print(printable(f"probegate: {error}"), file=sys.stderr)
        return 1


def _init(options: argparse.Namespace) -> int:
    from probegate.scaffold import WORKFLOW, uploads_models, write_starter

    for name, is_new in write_starter(Path.cwd()).items():
        print(f"wrote {name}" if is_new else f"kept {name}, which already exists")
    if uploads_models(Path.cwd()):
        print(f"WARNING: {WORKFLOW} uploads the runner's models. See the changelog for 0.3.0.")
    print("Next: pytest -m refusal_probes, then open probe-report/report.html")
    return 0


def _lock(options: argparse.Namespace) -> int:
    from probegate.checks.registry import load_study
    from probegate.probes.study.registration import lock_claims, lock_path

    path = lock_path(options.study)
    if names := lock_claims(load_study(options.study), path):
        print(f"Locked {', '.join(names)}. Commit {path.name} before the first run.")
    else:
        print("Every claim is locked already; a lock is never replaced.")
    return 0


def _prepare(options: argparse.Namespace) -> int:
    from probegate.sharding import prepare_share

    print(
        prepare_share(options.study, options.probe_cache, options.probe_model, options.probe_device)
    )
    return 0


def _labels(options: argparse.Namespace) -> int:
    from probegate.fixtures.study import Options
    from probegate.label_sheet import write_label_sheet
    from probegate.probes.study.loading import study_name

    output = options.output or options.study.with_name(f"{study_name(options.study)}.labels.csv")
    shared = Options(options.probe_cache, options.probe_model, options.probe_device)
    count = write_label_sheet(options.study, output, (options.sample, options.disputed), shared)
    print(printable(f"Wrote {count} rows to {output}. Fill in your_label for every row, right or"))
    print("wrong, and name the file as corrections under [labels].")
    return 0


def _verify(options: argparse.Namespace) -> int:
    with importing_for_good("probegate.verification"):
        from probegate.verification import problems_with, read_report

    report = read_report(options.folder)
    if problems := problems_with(report, options.folder, options.probe_model):
        print("NOT VERIFIED", *(printable(f"- {problem}") for problem in problems), sep="\n")
        return 1
    unchanged = "the studies, data, models and checks are unchanged"
    print(printable(f"Verified. {headline(report)}; {unchanged}."))
    if report.deselected:
        print(printable(f"- {deselected(report)}"))
    for claim in report.claims:
        if claim.registration:
            print(printable(f"- {claim.study}/{claim.key}: {registration(claim)}"))
    for study in report.provenance:
        if study["dropped_claims"]:
            print(printable(f"- locked, then dropped: {', '.join(study['dropped_claims'])}"))
    return 0


def _check_model(options: argparse.Namespace) -> int:
    from probegate.model_check import check_model

    agrees = check_model(options.model, options.dtype, options.probe_device, options.probe_cache)
    return 0 if agrees else 1


def _cache(options: argparse.Namespace) -> int:
    from probegate.probes.store.entries import cache_root
    from probegate.probes.store.upkeep import entries, prune, total

    root = cache_root(options.probe_cache)
    if options.prune is not None:
        print(f"Removed {total(prune(root, options.prune))}.")
    held = entries(root)
    print(printable(f"{root} holds {total(held)}."))
    for kind in dict.fromkeys(entry.kind for entry in held):
        own = [entry for entry in held if entry.kind == kind]
        idle = max(entry.idle_days for entry in own)
        print(f"  {kind:13}{total(own):>28}, unused for up to {idle:.0f} days")
    return 0
