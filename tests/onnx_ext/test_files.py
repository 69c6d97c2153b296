"""Corrupt files are rejected, and saving preserves the model."""

import os
import stat

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from optax_ext.onnx import load
from optax_ext.onnx._loading import files
from tests.onnx_ext.graphs import (
    assert_all_close,
    make_linear_model,
    make_runtime_function,
    sample_normal,
)


@pytest.fixture
def model_path(tmp_path):
    onnx.save(make_linear_model(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def external_model_path(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        make_linear_model(), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    return path


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def assert_saves_new_weights(model, path):
    w, b, x = sample_normal(3, 2, seed=2), sample_normal(2, seed=3), sample_normal(4, 3)
    model.save({"w": w, "b": b}, path)
    onnx.checker.check_model(path, full_check=True)
    assert_all_close(make_runtime_function(path)(x), [x @ w + b])


def test_file_truncated_at_any_byte_is_rejected(model_path):
    proto = make_linear_model()
    del proto.opset_import[1:]  # Without this unused entry, every byte is needed.
    serialized = proto.SerializeToString()
    for length in range(len(serialized)):
        model_path.write_bytes(serialized[:length])
        with pytest.raises(ValueError, match=r"model\.onnx.*truncated"):
            load(model_path)


@pytest.mark.parametrize("corrupt", [os.remove, lambda path: os.truncate(path, 10)])
def test_missing_external_data_is_rejected(external_model_path, corrupt):
    corrupt(external_model_path.with_name("weights"))
    with pytest.raises(ValueError, match=r"external data of .*model\.onnx is missing"):
        load(external_model_path)


def test_proto_without_its_external_data_is_rejected(external_model_path):
    with pytest.raises(ValueError, match=r"external data of \['w', 'b'\].*path"):
        load(onnx.load(external_model_path, load_external_data=False))


def test_saving_over_a_source_with_external_data_leaves_that_data(external_model_path):
    before = read_directory(external_model_path.parent)
    assert_saves_new_weights(load(external_model_path), external_model_path)
    assert read_directory(external_model_path.parent).keys() == before.keys()
    assert read_directory(external_model_path.parent)["weights"] == before["weights"]


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("float", np.float32),
        ("float16", np.float16),
        ("bfloat16", jnp.bfloat16),
        ("double", np.float64),
    ],
)
def test_saving_the_loaded_weights_reproduces_the_model(tmp_path, element, dtype):
    proto = make_linear_model(element, dtype)
    proto.doc_string = "kept"
    with jax.enable_x64(dtype == np.float64):
        model = load(proto)
        assert model.params["w"].dtype == dtype
        float64_params = {
            name: np.asarray(value, np.float64) for name, value in model.params.items()
        }
        model.save(float64_params, tmp_path / "saved.txt")
    assert onnx.load(tmp_path / "saved.txt", "protobuf") == proto


def test_weights_stored_as_typed_lists_are_replaced(tmp_path):
    proto = make_linear_model()
    proto.graph.initializer[1].CopyFrom(onnx.helper.make_tensor("b", 1, [2], [1.0, 2.0]))
    assert_saves_new_weights(load(proto), tmp_path / "saved.onnx")


def test_saving_keeps_permissions_and_links(model_path):
    model_path.chmod(0o640)
    link = model_path.with_name("latest.onnx")
    link.symlink_to(model_path)
    assert_saves_new_weights(load(model_path), link)
    assert link.is_symlink()
    assert stat.S_IMODE(model_path.stat().st_mode) == 0o640


def test_new_file_has_the_default_permissions(model_path):
    assert_saves_new_weights(load(model_path), model_path.with_name("new.onnx"))
    assert model_path.with_name("new.onnx").stat().st_mode == model_path.stat().st_mode


def test_model_too_large_for_one_file_gets_a_data_file(model_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 0)
    proto = make_linear_model()
    proto.graph.initializer.append(onnx.numpy_helper.from_array(sample_normal(1000), "large"))
    assert_saves_new_weights(load(proto), model_path)
    (data,) = model_path.parent.glob("model.onnx.*.data")
    assert data.read_bytes() == sample_normal(1000).tobytes()
    assert data.stat().st_mode == model_path.stat().st_mode


def test_full_disk_leaves_the_old_file(model_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    before, model = read_directory(model_path.parent), load(model_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(model.params | {"b": sample_normal(2)}, model_path)
    assert read_directory(model_path.parent) == before


@pytest.mark.parametrize("invalid_value", [np.nan, 1e5])
def test_weights_that_are_not_finite_in_the_files_dtype_are_not_saved(tmp_path, invalid_value):
    model = load(make_linear_model("float16", np.float16))
    with pytest.raises(ValueError, match=r"'b'\] is not finite in float16"):
        model.save(model.params | {"b": np.float32([0, invalid_value])}, tmp_path / "saved.onnx")
    assert not read_directory(tmp_path)


def test_unusable_destination_is_explained(model_path, monkeypatch):
    model = load(model_path)
    with pytest.raises(FileNotFoundError, match="create the directory"):
        model.save(model.params, model_path.parent / "absent" / "model.onnx")
    with pytest.raises(PermissionError, match="not a writable file"):
        model.save(model.params, model_path.parent)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Even for the superuser.
    with pytest.raises(PermissionError, match="not a writable file"):
        model.save(model.params, model_path)
