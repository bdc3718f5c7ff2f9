"""Which matrices send their changes with equal singular values, under local steps."""

from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_core import travels_exact
from zpp_optim._combined import members_of
from zpp_train._parameters.plan import Plan


def isotropic_matrices(plan: Plan, optimizer: Optimizer) -> set[int]:
    """Master indices. Muon's steps are so already, and a vocabulary's rows are not alike."""
    others: set[Tensor] = set()
    for module in plan.model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            others.update(module.parameters(recurse=False))
        elif hasattr(type(module), "get_output_embeddings"):  # as Hugging Face's models have
            head = cast(Any, module).get_output_embeddings()
            others.update(head.parameters() if isinstance(head, nn.Module) else ())
    for member in members_of(optimizer):
        if any("muon" in kind.__name__.lower() for kind in type(member).__mro__):
            # Classes outside torch often have AdamW built in, for the groups without this flag.
            groups = (group for group in member.param_groups if group.get("use_muon", True))
            others.update(parameter for group in groups for parameter in group["params"])
    trained = plan.trained().items()
    return {at for at, p in trained if p not in others and not travels_exact(plan.shapes[at])}
