import pytest

from zpp_core import Topology, predict_memory

SHAPES, TOPOLOGY = [(4096, 4096)] * 8, Topology(nodes=4, ranks_per_node=8)
PARAMETERS = 8 * 4096 * 4096
OPTIMIZER = {"offload_optimizer": True}
EVERYTHING = OPTIMIZER | {"offload_parameters": True}


@pytest.mark.parametrize(
    ("settings", "on_device", "offloaded"),
    [
        ({}, 6 / 8 + 12 / 32, 0),
        (OPTIMIZER, 6 / 8, 12 / 32),
        (EVERYTHING, 4 / 8, 2 / 8 + 12 / 32),
        ({"stage": 2, "moments": 0}, 2 + 4 / 8 + 4 / 32, 0),
        ({"stage": 1, "layout": "world"}, 2 + 4 / 8 + 12 / 32, 0),
        ({"stage": 0, **OPTIMIZER}, 4 + 4 / 8, 12 / 32),
        ({"layout": "world", "hpz": False}, 18 / 32, 0),
        (
            {"layout": "world", "hpz": 16, **EVERYTHING},
            (1 + 2 / 128 + 1 / 128 + 1 / 4096) / 16,
            18 / 32,
        ),
        ({"local_steps": 1}, (6 + 12 + 4) / 8 + 8 / 32, 0),
        ({"local_steps": 1, **OPTIMIZER}, 2 / 8, (4 + 12 + 4) / 8 + 8 / 32),
        ({"layout": "replicated"}, 16, 0),
        ({"layout": "replicated", "stage": 2}, 2 + 16 / 32, 0),
    ],
    ids=str,
)
def test_bytes_for_each_parameter(settings, on_device, offloaded):
    memory = predict_memory(iter(SHAPES), TOPOLOGY, **settings)
    assert memory.device_bytes == on_device * PARAMETERS
    assert memory.offloaded_bytes == offloaded * PARAMETERS


@pytest.mark.parametrize(
    "setting",
    [
        *({"layout": "ring"}, {"stage": 4}, {"precision": "fp8"}, {"frozen": "int3"}),
        *({"weights": None}, {"moments": -1}, {"hpz": 2}, {"offload_parameters": True}),
        *({"accumulation_steps": 0}, {"frozen_shapes": [100]}, {"frozen_shapes": [(-1, 2)]}),
        *({"local_steps": 0}, {"local_steps": 8, "layout": "world"}),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} "):
        predict_memory(SHAPES, TOPOLOGY, **setting)
