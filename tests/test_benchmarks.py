"""The speed benchmark's command line, and the counts that the GPU report takes from HLO."""

import json
import sys

import jax
import jax.numpy as jnp
import pytest

import optax_ext
from benchmarks.gpu import hlo
from benchmarks.speed import __main__ as speed


def parse_compiled(function, *arguments):
    return hlo.parse_module(jax.jit(function).lower(*arguments).compile().as_text())


def test_matmul_flops_include_loop_iterations():
    def multiply_repeatedly(x, y):
        return jax.lax.scan(lambda x, _: (x @ y, None), x, length=5)[0]

    module = parse_compiled(multiply_repeatedly, jnp.ones((48, 64)), jnp.ones((64, 64)))
    assert hlo.count_matmul_flops(module) == {"f32": 5 * 2 * 48 * 64 * 64}


def test_bytes_and_merged_leaves_of_one_fusion():
    module = hlo.parse_module(
        "ENTRY %main () -> () {\n"
        + "".join(f"  %p{index} = bf16[4,8]{{1,0}} parameter({index})\n" for index in range(6))
        + "  %flat = bf16[32]{0} bitcast(%p4)\n"
        + "  ROOT %f = (bf16[32]{0}, u8[32]{0}) fusion(%p0, %p3, %flat), kind=kLoop, calls=%g\n}"
    )
    assert hlo.count_bytes_moved(module) == 32 * (3 * 2 + 2 + 1)
    assert hlo.count_merged_leaves(module, leaf_count=3) == 2


@pytest.fixture
def run_speed(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "share_device_with_torch", lambda: None)
    monkeypatch.setattr(speed.report, "save_plot", lambda *_: None)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    options = ["--tiny", "--rounds", "1", "--tree", "leaf-67m", "--output", str(tmp_path)]
    return lambda *arguments: speed.main([*options, *arguments])


def test_failing_baseline_does_not_stop_other_cases(run_speed, tmp_path):
    (tmp_path / "optax_ext").mkdir()
    (tmp_path / "optax_ext/__init__.py").write_text("def sgd(*_, **__): raise OSError('broken')")

    status = run_speed("--case", "sgd/ox-float32", "sgd/optax-master", "--baseline", str(tmp_path))

    first, second = json.loads((tmp_path / "speed.json").read_text())["records"]
    assert status == 1
    assert first["baseline"] == {"error": "OSError: broken"}
    assert first["stored_bytes_per_parameter"] == pytest.approx(8, abs=0.01)
    assert second["stored_bytes_per_parameter"] == pytest.approx(10, abs=0.01)
    assert "Over optax-master" in (tmp_path / "speed.md").read_text()
    assert sys.modules["optax_ext"] is optax_ext


def test_pattern_without_match_is_rejected(run_speed, capsys):
    with pytest.raises(SystemExit):
        run_speed("--case", "adamw", "adamv")
    assert "'adamv' matches nothing" in capsys.readouterr().err
