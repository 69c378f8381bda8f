"""A program that follows the released docs keeps working.

``released/`` holds the code of the README and the guide at commit 4290534, verbatim. Only the
changelog's upgrade steps may be applied to it.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pytest

UPGRADE_STEPS = {
    "readme": {},
    "guide": {  # The metrics take a distribution.
        "penalised(x_test), penalised[-1].thresholds": (
            "cmtp2_ext.Binned(penalised(x_test), penalised[-1].grid)"
        )
    },
}


@pytest.mark.parametrize("page", UPGRADE_STEPS)
def test_released_docs_run(page, tmp_path, monkeypatch, capsys):
    code = (Path(__file__).parent / "released" / f"{page}.txt").read_text()
    for old, new in UPGRADE_STEPS[page].items():
        assert code.count(old) == 1
        code = code.replace(old, new)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec(code, {})
    assert "violation rate" in capsys.readouterr().out
