"""The trajectories recorded from PyTorch, Keras, Paddle, ONNX and ONNX Runtime."""

import pytest

from tests.dialects.helpers import get_factory
from tests.trajectories import RECORDING, assert_matches_recording, get_keyword_arguments

CASES = [case for case in RECORDING["cases"] if case["framework"] != "optax"]
ONE_CASE_PER_FRAMEWORK = {case["framework"]: case for case in reversed(CASES)}.values()


def make_optimizer(case):
    return get_factory(f"{case['framework']}.{case['optimizer']}")(**get_keyword_arguments(case))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_matches_the_recording(case):
    assert_matches_recording(case, make_optimizer(case), is_jitted=True)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("is_jitted", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("case", ONE_CASE_PER_FRAMEWORK, ids=lambda case: case["id"])
def test_matches_the_recording_with_optimizations(case, is_jitted):
    assert_matches_recording(case, make_optimizer(case), is_jitted)
