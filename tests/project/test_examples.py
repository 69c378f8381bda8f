import runpy
from pathlib import Path

import matplotlib.pyplot as plt

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_penalty_makes_demand_fall_with_price():
    unconstrained, penalised = runpy.run_path(EXAMPLES / "demand.py")["main"]()
    assert unconstrained.rows_affected > 0.9 and penalised.rows_affected < 0.05


def test_lightgbm_example_repairs_the_model_that_it_audits(tmp_path, capsys):
    plt.switch_backend("agg")
    runpy.run_path(EXAMPLES / "audit_lightgbm.py")["main"](tmp_path / "audit.png")
    output = capsys.readouterr().out
    before, after = output.split("After:")
    assert "Monotonicity violations in" in before and "poor to excellent, 4 values" in before
    assert "No monotonicity violation found" in after and "Test pinball loss" in after
    assert (tmp_path / "audit.png").exists()
