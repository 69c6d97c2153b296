"""Prints the counts of XLA's compiler for an NVIDIA H100. No GPU is needed, and nothing is timed
except the compiler. Bytes moved and temporaries are in bytes a parameter.

Rows are named SECTION/OPTIMIZER/IMPLEMENTATION, such as leaf/adamw/ox-8bit. The sections:

  leaf            one large leaf: bytes moved, temporaries, instructions an element
  kernels         80 large leaves: most leaves merged into one kernel, compiled kernels
  traffic         Llama-1B's 146 leaves: bytes moved, temporaries
  compile-large   80 large leaves: trace and compile time against Optax, temporaries
  compile-small   450 small leaves: the same
  flops-*         Muon on Llama-1B's matrices, separate or stacked: FLOPs by dtype
  replicated-*    the same on 8 devices with replicated parameters: FLOPs a device
  fsdp-*          the same with sharded parameters
  train           train/MODEL/OPTIMIZER: peak memory of a whole step through make_train_step
  ordinary        the same for a step that computes all gradients before the update
"""

import argparse
import collections
import sys

import jax

from benchmarks.gpu import optimizer_step, train_step
from benchmarks.reporting import format_error, format_line, format_table, matches_any

DEFAULT_PATTERNS = [
    "leaf/adamw/*-float32",
    "leaf/adamw/ox-master",
    *(
        f"leaf/{x}"
        for x in ("*-adamw/ox-8bit", "adamw/ox-8bit", "lamb", "lion", "sgd", "adafactor")
    ),
    "kernels/adamw/ox-8bit",
    "traffic/lion/ox-8bit",
    "traffic/adafactor/ox-32bit",
    "compile-*/adamw/ox-8bit",
    "compile-large/*muon/ox-8bit",
    "*-separate/muon/ox-8bit",
    "*-stacked/muon/ox-8bit",
    "train",
    "ordinary/7b",
]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("patterns", nargs="*", help="globs of row names or of their leading parts")
    parser.add_argument("--list", action="store_true", help="print the selected row names and exit")
    arguments = parser.parse_args()
    rows = dict([*optimizer_step.list_rows(), *train_step.list_rows()])
    patterns = arguments.patterns or DEFAULT_PATTERNS
    for pattern in patterns:
        if not any(matches_any(name, [pattern]) for name in rows):
            parser.error(f"no row matches {pattern!r}; --list '*' prints all row names")
    names = [name for name in rows if matches_any(name, patterns)]
    if arguments.list:
        print("\n".join(names))
        return 0

    tables, has_failed = collections.defaultdict(list), False
    for name in names:
        section, _, label = name.partition("/")
        try:
            cells = rows[name]()
        except Exception as error:
            cells, has_failed = {"Error": format_error(error)}, True
        print(name, format_line(cells), sep=" | ", file=sys.stderr, flush=True)
        tables[section].append({"Row": label, **cells})
    print(f"\nCompiled for an NVIDIA H100 by JAX {jax.__version__}.")
    for section, table in tables.items():
        print(f"\n### {section}\n\n{format_table(table)}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
