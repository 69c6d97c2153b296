"""A restored run continues bit for bit, and restoring into another format raises."""

import itertools
import subprocess
import sys

import flax.serialization
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests import checkpoint_worker, helpers
from tests.checkpoint_worker import continue_run, get_checkpoint_directory, init_run
from tests.helpers import FORMATS, SAMPLED_FORMATS


@pytest.fixture(scope="module")
def saved_runs(tmp_path_factory):
    """A directory of checkpoints in all formats, and the final values in `SAMPLED_FORMATS`."""
    root, expected_results = tmp_path_factory.mktemp("checkpoints"), []
    with ocp.StandardCheckpointer() as checkpointer:
        for formats in FORMATS:
            directory = get_checkpoint_directory(root, formats)
            run = init_run(formats, device_count=4)
            if formats in SAMPLED_FORMATS:
                run = continue_run(formats, *run)
                expected_results.append(helpers.flatten_tree(continue_run(formats, *run)))
            directory.mkdir()
            checkpointer.save(directory / "orbax", run)
            (directory / "flax").write_bytes(flax.serialization.to_bytes(run))
    return root, expected_results


def test_a_new_process_continues_on_another_mesh(saved_runs):
    root, expected_results = saved_runs
    subprocess.run(
        [sys.executable, "-m", checkpoint_worker.__name__, root], cwd=helpers.ROOT, check=True
    )
    for formats, expected in zip(SAMPLED_FORMATS, expected_results, strict=True):
        for library in ("orbax", "flax"):
            np.testing.assert_array_equal(
                np.load(get_checkpoint_directory(root, formats) / f"{library}.npy"), expected
            )


def test_restoring_into_another_format_fails(saved_runs):
    for source, other in itertools.permutations(FORMATS, 2):
        directory, target = (
            get_checkpoint_directory(saved_runs[0], source),
            init_run(other, device_count=4),
        )
        with pytest.raises(ValueError, match="do not match"):
            ocp.StandardCheckpointer().restore(directory / "orbax", target)
        with pytest.raises(ValueError, match="do not match"):
            flax.serialization.from_bytes(target, (directory / "flax").read_bytes())
