"""A model's tensors, in the names and shapes that `save_pretrained` writes. See Note [Rules]."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from zpp_train._hf.rules import Rules, library


def as_saved(
    contents: Mapping[str, Callable[[], Tensor]], rules: Rules
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors as saved, reading at once only those that one converter needs together."""
    if not rules.transforms:
        yield from ((name, read()) for name, read in contents.items())
        return
    revert = library().revert_weight_conversion
    converters = [rule.reverse_transform() for rule in reversed(rules.converters())]
    groups: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in contents:
        matches = (rule.rename_source_key(name) for rule in converters)
        groups[next((key for key, pattern in matches if pattern is not None), None)].append(name)
    tensors: dict[str, Tensor] = {}
    model = rules.stand_in(tensors.__getitem__)
    # Renamings never look at values, so pass each name as its own value, and read the tensors
    # afterwards.
    for key, name in revert(model, {name: name for name in groups.pop(None, [])}).items():
        yield key, contents[name]()
    for names in groups.values():
        tensors.clear()
        tensors.update((name, contents[name]()) for name in names)
        yield from revert(model, tensors).items()
