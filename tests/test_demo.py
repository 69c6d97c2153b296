"""A short run of the demo."""

import math
from pathlib import Path

import pytest

from examples import demo


def test_demo_trains_counts_bytes_and_plots(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(demo, "VALIDATION_WINDOWS", 8)
    monkeypatch.setattr(demo, "MODEL", demo.MODEL.clone(depth=1))
    plot = tmp_path / "new" / "demo.png"

    demo.main(["--steps", "10", "--plot", str(plot)])

    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" ms")]
    *adamw_bytes, muon_bytes = (float(size) for *_, size, _, _ in rows)
    assert adamw_bytes == [12, 6, 4]
    assert 3 < muon_bytes < 3.5  # Its embeddings, head and vectors take AdamW's 4 bytes.
    uniform_loss = math.log(demo.MODEL.vocabulary)
    assert all(float(loss) < 0.8 * uniform_loss for *_, loss, _, _, _ in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_demo_rejects_fewer_than_two_steps(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        demo.main(["--steps", "1"])
    assert "at least 2" in capsys.readouterr().err
