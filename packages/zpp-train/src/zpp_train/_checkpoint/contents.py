"""The tensors of an export: a whole model, an adapter, or the two merged. None is read yet."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from zpp_quant._frozen_storage import Storage, dense_name
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._hf import base_traits
from zpp_train._hf.from_files import as_loaded
from zpp_train._hf.rules import Rules
from zpp_train._hf.tensor_files import read_headers

Read = Callable[[], Tensor]
Contents = dict[str, Read]
_LORA_PART = re.compile(r"(.*)\.lora_(embedding_)?[AB]\.[^.]+(\.weight)?")
_NOTED_MATRICES = 8


def whole_model(saved: Checkpoint) -> Contents:
    """Every tensor, under each of its names. Reading a frozen weight that was left out raises."""
    contents: Contents = {}
    scales = {p["codes"]["scales"] for p in saved.parameters.values() if "codes" in p}
    for name, facts in saved.parameters.items():
        for alias in () if name in scales else (name, *facts["aliases"]):
            contents[dense_name(alias)] = _Parameter(saved, name)
    return contents | {
        name: buffer.clone for name, buffer in saved.rank_state(0)["buffers"].items()
    }


def lacking(contents: Contents) -> list[str]:
    return [name for name, read in contents.items() if not getattr(read, "is_stored", True)]


def adapter(saved: Checkpoint) -> Contents:
    names, contents = _names(saved), whole_model(saved)
    own = {name for name in contents if name in names and names[name]["adapter"] != name}
    # Other trained parameters, such as biases, are exported with the adapter.
    trained = {name for name, facts in saved.parameters.items() if facts["group"] is not None}
    for name, facts in saved.parameters.items():
        if facts.get("changed") and name not in own:
            raise ValueError(
                f"the frozen {name} is no longer the base model's, and an adapter cannot hold it; "
                f"export with --merge"
            )
    return {names[name]["adapter"]: contents[name] for name in contents if name in own | trained}


def base_note(saved: Checkpoint) -> dict[str, Any]:
    """The traits of the base's smallest matrices, by which a load cheaply recognizes the base."""
    names, parameters = _names(saved), saved.parameters
    scales = {facts["codes"]["scales"] for facts in parameters.values() if "codes" in facts}
    sizes = {
        name: math.prod(facts.get("codes", facts)["shape"])
        for name, facts in parameters.items()
        if "base" in facts and len(facts["shape"]) == 2 and name not in scales
    }
    note = {}
    for name in sorted(sizes, key=sizes.__getitem__)[:_NOTED_MATRICES]:
        keys = [dense_name(key) for key in names[name]["base"]]
        note[name] = parameters[name] | {"keys": keys}
        if codes := parameters[name].get("codes"):
            note[codes["scales"]] = parameters[codes["scales"]]
    return note


def merged(saved: Checkpoint, base: str | None) -> tuple[Contents, bool]:
    """The merged tensors under the base model's names, and whether tied weights are still equal."""
    facts, names, contents = saved.body["hugging_face"], _names(saved), whole_model(saved)
    for name in names:  # Codes have other names than the weights that they stand for.
        if (dense := dense_name(name)) != name:
            base_names = [dense_name(n) for n in names[name]["base"]]
            names = names | {dense: {"adapter": dense, "base": base_names}}
    origins = dict(contents)
    if missing := lacking(contents):
        method = facts["adapter_config"].get("init_lora_weights", True)
        if method not in (True, False, "gaussian", "eva", "orthogonal"):
            raise ValueError(
                f"init_lora_weights={method!r} changes the base weights, which {saved.path} lacks; "
                f"export the adapter, and merge it with PEFT"
            )
        source = base or facts["adapter_config"].get("base_model_name_or_path")
        reads = _from_base(source, missing, contents, names, Rules.from_facts(facts))
        stored = {cast(_Parameter, contents[name]).name: read for name, read in reads.items()}
        unless = None if base else "--base names the one to merge into, even if it differs"
        found = base_traits.as_trained(saved.parameters, stored)
        base_traits.check(saved.path, saved.parameters, source, found, unless=unless)
        contents |= reads
    elif base is not None:
        raise ValueError(f"{saved.path} has its frozen weights, so --base would have no effect")
    result: Contents = {}
    changed = set()
    for name, read in contents.items():
        path = name.removesuffix(".base_layer.weight")
        if names[name]["adapter"] != name and ".modules_to_save." not in name:
            _check_is_lora(name, facts, saved)
        elif path in facts["lora"]:
            result[names[name]["base"][0]] = functools.partial(_merge, read, path, facts, contents)
            changed.add(name)
        elif ".modules_to_save." in name:
            result[names[name]["base"][0]] = read
            changed.add(re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name))
        else:
            result.setdefault(names[name]["base"][0], read)
    return result, not any(getattr(origins.get(name), "is_tied", False) for name in changed)


class _Parameter:
    def __init__(self, saved: Checkpoint, name: str) -> None:
        self._saved, self.name, self._facts = saved, name, saved.parameters[name]
        self.is_stored = saved.weights_key(name) is not None
        self.is_tied = bool(self._facts["aliases"])
        self.shape = tuple(self._facts.get("codes", self._facts)["shape"])

    def __call__(self) -> Tensor:
        values, codes = self._saved.whole(self.name), self._facts.get("codes")
        if codes is None:
            return values
        scales = self._saved.whole(codes["scales"])
        return Storage.from_facts(codes).decode(values, scales, torch.float32)


def _names(saved: Checkpoint) -> dict[str, Any]:
    facts = saved.body["hugging_face"]
    if facts["adapters"] != 1:
        raise ValueError(f"{saved.path} has {facts['adapters']} adapters, and an export takes one")
    return dict(facts["names"])


def _from_base(
    base: str | None,
    missing: list[str],
    contents: dict[str, Any],
    names: dict[str, Any],
    rules: Rules,
) -> Contents:
    if not base:
        raise ValueError("the checkpoint has no frozen weights; name their model with --base")
    shapes = {key: contents[name].shape for name in missing for key in names[name]["base"]}
    try:
        headers = as_loaded(read_headers([base]), rules, shapes)
    except ValueError as error:
        raise ValueError(f"{error}; --base names the model with the frozen weights") from None
    # Files hold a tied weight under one of its names.
    found = {
        contents[n].name: headers[k] for n in missing for k in names[n]["base"] if k in headers
    }
    for name in missing:
        stored = found.get(contents[name].name)
        if stored is None or stored.shape != contents[name].shape:
            raise ValueError(
                f"{base} has no {names[name]['base'][0]} of shape {contents[name].shape}; give "
                f"--base the model that the adapter was trained on"
            )
    return {name: found[contents[name].name].read for name in missing}


def _check_is_lora(name: str, facts: dict[str, Any], saved: Checkpoint) -> None:
    match, config = _LORA_PART.fullmatch(name), facts["adapter_config"]
    variants = ("use_dora", "use_qalora", "alora_invocation_tokens", "target_parameters")
    is_plain = config.get("peft_type") == "LORA" and not any(map(config.get, variants))
    is_matrix = len(saved.parameters.get(name, {}).get("shape", ())) == 2
    if not (is_plain and is_matrix and match and match[1] in facts["lora"]):
        raise ValueError(
            f"{name} is not plain LoRA on a linear or embedding layer; export the adapter, and "
            f"merge it with PEFT"
        )


def _merge(read: Read, path: str, facts: dict[str, Any], contents: Contents) -> Tensor:
    layer = facts["lora"][path]
    is_linear = f"{path}.lora_A.{layer['adapter']}.weight" in contents
    pattern = "{}.lora_{}.{}.weight" if is_linear else "{}.lora_embedding_{}.{}"
    a, b = (contents[pattern.format(path, part, layer["adapter"])]().float() for part in "AB")
    left, right = (b, a) if is_linear and not layer["transposed"] else (a.T, b.T)
    return torch.addmm(read().float(), left, right, alpha=layer["scaling"])
