"""Runs a function in a process of its own, which can be killed, capped or given faulty code.

The processes are forked from a server that has imported the slow libraries, and none of probegate.
"""

import multiprocessing

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "hypothesis",
        "matplotlib.figure",
        "openpyxl",
        "pyarrow.parquet",
        "pydantic.main",
        "pytest",
        "sklearn.linear_model",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
        "tests.frozen_imports",
    ]
)


def start(function, *arguments):
    process = _CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


def exit_status(process, seconds=300):
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError(f"still running after {seconds} s")
    return process.exitcode
