"""With local steps: the outer step that suits the inner optimizer. docs/local-steps.md says why."""

from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_core import travels_exact
from zpp_optim._combined import members_of
from zpp_train._layouts.local import OuterStep
from zpp_train._parameters.plan import Plan

# The default outer learning rate and momentum for each case.
_WITH_MUON, _ON_TWO_NODES, _ON_MORE_NODES = (0.5, 0.7), (0.8, 0.6), (1.0, 0.7)


def choose_outer_step(plan: Plan, optimizer: Optimizer) -> OuterStep:
    """Choose the outer rate and momentum, and the matrices whose changes are made isotropic.

    Muon's matrices are left out, since its steps are isotropic already. So are embeddings and
    output layers, whose rows for different tokens are not alike.
    """
    config, with_muon = plan.config, _updated_by_muon(optimizer)
    has_muon = bool(with_muon)

    def nesterov(nodes: int) -> tuple[float, float]:
        lr, momentum = _WITH_MUON if has_muon else _ON_TWO_NODES if nodes <= 2 else _ON_MORE_NODES
        return (
            lr if config.outer_lr is None else config.outer_lr,
            momentum if config.outer_momentum is None else config.outer_momentum,
        )

    others, trained = with_muon | vocabularies(plan.model), plan.trained().items()
    return OuterStep(
        nesterov,
        {at for at, p in trained if p not in others and not travels_exact(plan.shapes[at])},
    )


def _updated_by_muon(optimizer: Optimizer) -> set[Tensor]:
    """The parameters that Muon updates. Many Muon classes use AdamW where `use_muon=False`."""
    return {
        parameter
        for member in members_of(optimizer)
        if any("Muon" in kind.__name__ for kind in type(member).__mro__)
        for group in member.param_groups
        if group.get("use_muon", True)
        for parameter in group["params"]
    }


def vocabularies(model: nn.Module) -> set[Tensor]:
    """The parameters of embeddings, and of the output layers of Hugging Face's models."""
    layers = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    owners = (m for m in model.modules() if hasattr(type(m), "get_output_embeddings"))
    heads = (cast(Any, owner).get_output_embeddings() for owner in owners)
    return {p for m in (*layers, *heads) if isinstance(m, nn.Module) for p in m.parameters()}
