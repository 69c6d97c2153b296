import warnings

import pytest


@pytest.fixture(autouse=True)
def _allow_models_without_weights():
    """Most graphs here test one operator, and have nothing to train."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model has nothing to train")
        yield
