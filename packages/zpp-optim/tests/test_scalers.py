import json
import math
from pathlib import Path

import pytest

from zpp_optim import DynamicLossScaler, StaticLossScaler

# Recorded from DeepSpeed 0.20.3. X is an overflow.
TRACES = json.loads(Path(__file__).with_name("loss_scale_traces.json").read_text())
SETTINGS = ("initial_scale", "window", "min_scale", "hysteresis", "consecutive_hysteresis")


@pytest.mark.parametrize("trace", TRACES, ids=range(len(TRACES)))
@pytest.mark.parametrize("reload", [False, True])
def test_the_dynamic_scaler_reproduces_deepspeeds_trace(trace, reload):
    settings = [trace[name] for name in SETTINGS]
    scaler = DynamicLossScaler(*settings)
    for mark, expected in zip(trace["overflows"], trace["scale_after_step"], strict=True):
        if reload:
            saved, scaler = scaler.state_dict(), DynamicLossScaler(*settings)
            scaler.load_state_dict(saved)
        if expected == "error":
            with pytest.raises(RuntimeError, match="minimum loss scale"):
                scaler.update(mark == "X")
        else:
            scaler.update(mark == "X")
            assert scaler.scale == expected


def test_the_defaults_are_deepspeeds():
    assert DynamicLossScaler() == DynamicLossScaler(2**16, 1000, 1, 2, False)


def test_the_scale_stops_at_a_minimum_that_is_no_power_of_two_and_stays_finite():
    low, high = DynamicLossScaler(8, 1, 5, 1), DynamicLossScaler(2.0**1022, 1)
    low.update(True)
    for _ in range(5):
        high.update(False)
    assert (low.scale, high.scale) == (5, 2.0**1023)


@pytest.mark.parametrize(
    "setting",
    [
        *({"initial_scale": value} for value in (0, math.inf, math.nan, "8", True)),
        *({"window": 0}, {"window": 2.5}, {"min_scale": 100_000}, {"hysteresis": 0}),
        {"consecutive_hysteresis": "false"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is "):
        DynamicLossScaler(**setting)


def test_the_static_scaler_stays():
    scaler = StaticLossScaler(128)
    scaler.update(True)
    scaler.load_state_dict(DynamicLossScaler().state_dict())
    assert scaler.scale == 128
    with pytest.raises(ValueError, match="scale is 0"):
        StaticLossScaler(0)
