from functools import partial
from types import SimpleNamespace

import pytest
import torch
from matplotlib.figure import Figure

from titan_mxfp8.hosts.titan import stopwatch
from titan_mxfp8.tools.bench import timing
from titan_mxfp8.tools.bench.report import chart, geometric_means
from titan_mxfp8.tools.bench.section import OURS, RATIO, Settings, race, relative_error


def rows(settings, **arms):
    def error(result):
        return relative_error(result, [torch.ones(4), torch.ones(4)])

    return {row["arm"]: row for row in race(settings, "case", arms, error, tolerance=0.01)}


def gives(value):
    return lambda: lambda: [torch.ones(4), torch.full((4,), value)]


def test_only_right_results_are_timed():
    result = rows(
        Settings(torch.device("cpu"), 0),
        ours=gives(1.05),
        near=gives(1.05),
        far=gives(2.0),
        nan=gives(torch.nan),
        broken=lambda: 1 / 0,
    )
    assert [arm for arm, row in result.items() if "ms" in row] == ["near"]
    assert result["near"]["error"] == pytest.approx(0.05)
    assert all("wrong result" in result[arm]["note"] for arm in (OURS, "far", "nan"))
    assert result["broken"]["note"] == "cannot run: ZeroDivisionError: division by zero"


def test_arms_can_be_picked():
    settings = Settings(torch.device("cpu"), 0, arms=["b"])
    assert list(rows(settings, ours=gives(1.0), a=gives(1.0), b=gives(1.0))) == [OURS, "b"]


def test_an_arm_that_missed_a_case_gets_no_mean():
    timed = [("x", "a", 2.0), ("y", "a", 8.0), ("x", "b", 3.0), ("y", "b", None)]
    (mean,) = geometric_means([{"case": c, "arm": a, RATIO: r} for c, a, r in timed])
    assert (mean["arm"], mean[RATIO]) == ("a", pytest.approx(4))


def test_the_chart_gives_every_arm_a_bar_and_a_colour(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))
    arms = [OURS, "stock", *"abcdefghij"]
    layer = [{"case": "x", "arm": arm, "ms": 1.0} for arm in arms]
    chart({"machine": {"device": "CPU"}, "sections": {"layer": layer}}, tmp_path / "layer.png")
    assert len({bar.get_facecolor() for bar in figures[0].axes[0].patches}) == len(arms)


def test_long_steps_take_turns_and_one_pause_moves_no_figure(monkeypatch):
    calls = []

    def step(seconds):
        calls.append(seconds + 100 * (len(calls) == 7))

    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: sum(calls)))
    steps = [partial(step, 1), partial(step, 2)]
    assert timing.medians(steps, torch.device("cpu"), 2.0) == [1e3, 2e3]
    assert [seconds % 100 for seconds in calls] == [1, 2] * 7
