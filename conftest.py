"""Settings shared by the tests of all packages."""

import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_OFFLINE"] = "1"  # No test needs the Hub, but bitsandbytes would ask it.

settings.register_profile(
    "zpp",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("zpp")

# Further cells of matrices whose other cells always run. With them, CI would take too long.
EXHAUSTIVE = re.compile(
    "|".join(
        (
            r"awkward_models_train_as_one.*\[world-(?!RandomRoutes|PartlyFrozen|Tied)",
            r"awkward_models_train_as_one.*\[node-(BlockNeverUsed|Checkpointed\]|NoneOutputs)",
            r"any_topology_trains.*\[(world-sgd|node-sgd-\((1|3)|world-adamw-clipped-\(3)",
            r"stage_2_trains_awkward.*\[world",
            r"fp16_skips_the_same_steps_as_grad_scaler\[(exact-world|auto-node)",
            r"every_stage_and_precision.*\[(tf32|fp16.*world|bf16.*node)",
            r"identical_weights_and_follow_the_exact_loss\[2-Plain-config[2-4]",
            r"(unusual_loops_take|plain_backward_works_too).*world",
            r"fine_tuning_and_generating_match.*\[t5.*world",
            r"steps_scratch_is_a_few_buckets.*exact",
            r"with_delays_overlap_changes_no_bit\[(node-shape1|world-shape5)",
        )
    )
)


def pytest_runtest_setup(item):
    if EXHAUSTIVE.search(item.name) and os.environ.get("ZPP_TEST_ALL") != "1":
        pytest.skip("exhaustive: set ZPP_TEST_ALL=1")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
