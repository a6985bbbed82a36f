"""The `probegate` command. Each subcommand imports only what it needs."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from probegate.probes.errors import ProbegateError
from probegate.reports.wording import headline, printable, registration


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="probegate", description="Studies are run by pytest: pytest path/to/x.study.toml"
    )
    parser.add_argument("--version", action="version", version=version("pytest-probegate"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="write a starter study and a CI workflow here")
    init.set_defaults(run=_init)

    lock = commands.add_parser("lock", help="pre-register a study's claims before the first run")
    lock.add_argument("study", type=Path)
    lock.set_defaults(run=_lock)

    prepare = commands.add_parser(
        "prepare", help="fill the cache with labels and activations; shards under torchrun"
    )
    prepare.add_argument("study", type=Path)
    prepare.add_argument("--probe-cache", metavar="DIR", type=Path, help="as for pytest")
    prepare.add_argument("--probe-model", metavar="NAME_OR_DIR", help="as for pytest")
    prepare.add_argument("--probe-device", metavar="DEVICE", help="as for pytest")
    prepare.set_defaults(run=_prepare)

    verify = commands.add_parser("verify", help="is a report green, and made from today's files?")
    verify.add_argument("folder", metavar="DIR", type=Path, nargs="?", default="probe-report")
    verify.add_argument("--probe-model", metavar="NAME_OR_DIR", help="as given to pytest")
    verify.set_defaults(run=_verify)

    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, in an ASCII locale
    try:
        return int(options.run(options))
    except (ProbegateError, OSError) as error:
        print(printable(f"probegate: {error}"), file=sys.stderr)
        return 1


def _init(options: argparse.Namespace) -> int:
    from probegate.scaffold import write_starter

    for name, is_new in write_starter(Path.cwd()).items():
        print(f"wrote {name}" if is_new else f"kept {name}, which already exists")
    print("Next: pytest -m refusal_probes, then open probe-report/report.html")
    return 0


def _lock(options: argparse.Namespace) -> int:
    from probegate.probes.study.loading import load_study
    from probegate.probes.study.registration import lock_claims, lock_path

    file = load_study(options.study)
    if names := lock_claims(file):
        print(f"Locked {', '.join(names)}. Commit {lock_path(file).name} before the first run.")
    else:
        print("Every claim is locked already; a lock is never replaced.")
    return 0


def _prepare(options: argparse.Namespace) -> int:
    from probegate.sharding import prepare_share

    print(
        prepare_share(options.study, options.probe_cache, options.probe_model, options.probe_device)
    )
    return 0


def _verify(options: argparse.Namespace) -> int:
    from probegate.verification import problems_with, read_report

    report = read_report(options.folder)
    if problems := problems_with(report, options.folder, options.probe_model):
        print("NOT VERIFIED", *(printable(f"- {problem}") for problem in problems), sep="\n")
        return 1
    print(f"Verified. {headline(report)}; the studies, data and models are unchanged.")
    for claim in report.claims:
        if claim.registration:
            print(printable(f"- {claim.study}/{claim.id}: {registration(claim)}"))
    for study in report.provenance:
        if study["dropped_claims"]:
            print(printable(f"- locked, then dropped: {', '.join(study['dropped_claims'])}"))
    return 0
