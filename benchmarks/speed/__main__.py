"""Times the optimizer step of optax_ext and of each installed peer on the default JAX device.

A case is named OPTIMIZER/IMPLEMENTATION, such as adamw/ox-8bit, and is interleaved with Optax in
float32. Nothing is compiled while a case is timed. The exit status is 1 if a case fails.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import sys
from pathlib import Path

import jax

from benchmarks import trees
from benchmarks.reporting import format_line, matches_any
from benchmarks.speed import report
from benchmarks.speed.cases import DEFAULT_SELECTIONS, Case, TorchImplementation, list_cases
from benchmarks.speed.checkout import Checkout
from benchmarks.speed.measurement import measure_case
from benchmarks.speed.runners import RunnerFactory


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--tree", nargs="+", metavar="GLOB", help=f"any of {', '.join(trees.TREES)}")
    add_argument(
        "--case", nargs="+", default=["*"], metavar="GLOB", help="such as '*/ox-8bit' lamb"
    )
    add_argument("--exclude", nargs="+", default=[], metavar="GLOB", help="cases to skip")
    add_argument("--baseline", type=Path, help="another checkout of optax_ext to compare with")
    add_argument("--output", type=Path, default=Path("build/speed"), help="default: %(default)s")
    add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    add_argument(
        "--jobs",
        type=int,
        help="concurrent compilations; compile times are comparable between runs only at 1"
        " (default: 1 on a CPU, otherwise the number of cores)",
    )
    add_argument("--tiny", action="store_true", help="shrink every tree, for a dry run")
    add_argument("--list", action="store_true", help="print the selected cases and exit")
    return parser


def share_device_with_torch() -> None:
    """Must be called before JAX initializes its back end and before PyTorch is imported."""
    # Otherwise PyTorch's idle threads spin while JAX is being timed.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # JAX never returns memory to the driver. On 80 GB, this fraction holds two float32 cases of
    # Llama-1B, and the remainder holds one in PyTorch.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.66")


def select_cases(arguments: argparse.Namespace, is_cpu: bool) -> list[Case]:
    """Raises `ValueError` if a pattern matches nothing, so that a typo does not skip a case."""
    selection = DEFAULT_SELECTIONS["cpu" if is_cpu else "accelerator"]
    if arguments.tree:
        selection = {name: ["*"] for name in trees.TREES if matches_any(name, arguments.tree)}
    candidates = [case for item in selection.items() for case in list_cases(*item)]
    for option, patterns, names in (
        ("--tree", arguments.tree or [], list(selection)),
        ("--case", arguments.case, [case.name for case in candidates]),
    ):
        for pattern in patterns:
            if not any(matches_any(name, [pattern]) for name in names):
                raise ValueError(f"{option} {pattern!r} matches nothing; see --help and --list")
    return [
        case
        for case in candidates
        if matches_any(case.name, arguments.case) and not matches_any(case.name, arguments.exclude)
    ]


def describe_environment(job_count: int, arguments: argparse.Namespace) -> dict[str, str]:
    environment = {"device": jax.devices()[0].device_kind, "cores": str(os.cpu_count())}
    for package in ("jax", "optax", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            environment[package] = importlib.metadata.version(package)
    environment["concurrent compilations"] = str(job_count)
    if arguments.tiny:
        environment["trees"] = "tiny"
    if arguments.baseline:
        environment["baseline"] = arguments.baseline.name
    return environment


def compile_cases(factory: RunnerFactory, cases: list[Case], baseline: Checkout | None) -> None:
    print(f"Compiling {len(cases)} cases", flush=True)
    for case in cases:
        factory.submit_case(case)
        factory.submit_case(case.reference)
        if baseline and case.uses_optax_ext:
            factory.submit_case(case, baseline)
    if any(isinstance(case.get_implementation(), TorchImplementation) for case in cases):
        # The import overlaps compilation. If it fails, each PyTorch case reports the error.
        with contextlib.suppress(Exception):
            importlib.import_module("torch")
    factory.wait_for_compilation()


def main(argv: list[str] | None = None) -> int:
    parser = create_parser()
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1 or (arguments.jobs is not None and arguments.jobs < 1):
        parser.error("--rounds and --jobs must be at least 1")
    share_device_with_torch()
    is_cpu = jax.default_backend() == "cpu"
    try:
        cases = select_cases(arguments, is_cpu)
        baseline = arguments.baseline and Checkout(arguments.baseline)
    except ValueError as error:
        parser.error(str(error))
    if arguments.list:
        print("\n".join(f"{case.tree} {case.name}" for case in cases))
        return 0

    job_count = arguments.jobs or (1 if is_cpu else os.cpu_count() or 1)
    environment = describe_environment(job_count, arguments)
    print(format_line(environment), flush=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    shapes_by_tree = {
        name: trees.shrink_shapes(shapes) if arguments.tiny else shapes
        for name, shapes in trees.TREES.items()
    }
    records = []
    # On a CPU, only the executables that share a reference are kept in memory together.
    for _, group in itertools.groupby(cases, lambda case: is_cpu and case.reference):
        factory, members = RunnerFactory(shapes_by_tree, job_count), list(group)
        compile_cases(factory, members, baseline)
        for case in members:
            records.append(measure_case(factory, case, baseline, arguments.rounds))
            print(case.tree, format_line(report.format_record(records[-1])), sep=" | ", flush=True)
            # Writing after every case keeps the results of a run that is interrupted.
            report.write_results(records, environment, arguments.output)
    if importlib.util.find_spec("matplotlib"):
        report.save_plot(records, environment["device"], arguments.output / "speed.png")
    print(f"The results are in {arguments.output}.")
    return int(any(map(report.list_errors, records)))


if __name__ == "__main__":
    sys.exit(main())
