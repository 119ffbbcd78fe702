"""Which tensors are the weights of linear layers, and which of those a server fuses.

A checkpoint does not state its layers' classes. Loaders apply scales only in linear layers, and
would take any other layer's codes for its weights, so a tensor in doubt stays wide.
"""

import re
from collections.abc import Mapping

from narrowcast.reasons import Reason, ReasonKind
from narrowcast.storage.tensor import Tensor


class Unscaled(ReasonKind):
    EMBEDDING = "an embedding, which loaders do not scale"
    HEAD = "an output head, whose errors reach the result directly"
    ROUTER = "a router, where a small error picks other experts"
    NORM = "a norm or a bias"
    NOT_LINEAR = "not the weight of a linear layer"
    CONV1D = "a Conv1D layer, which loaders do not scale"
    UNKNOWN = "not known to be a linear layer; --force it if it is one"
    RAGGED = "its rows are not whole blocks of {subject}"
    LONG_ROWS = "its rows are longer than {subject} values"
    NONFINITE = "holds NaN or infinity, which would spoil the values that share its scale"
    STACKED = "experts in one tensor, which loaders of this model take only unscaled"
    FUSED = "servers fuse it with a layer that stays wide"


# By the last part of a layer's name that is not a number.
ROLES = {
    Unscaled.ROUTER: r"gate|.*router.*|.*expert_gate|gating|wg",
    Unscaled.HEAD: r"(.*_)?heads?|classifier|score|qa_outputs|embed_out|output_(layer|projection)"
    r"|vocab_projector",
    Unscaled.EMBEDDING: r"(?!.*(proj|linear|dense)).*(emb|token|codebook|bias|table|position).*"
    r"|w[tp]e|shared",
    Unscaled.NORM: r".*norm\d*|ln(_.*|\d*)",
}
ROLE_PATTERNS = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in ROLES.items()}
# By the whole name. Such names mean other things inside a numbered layer.
ROUTER = re.compile(r"(^|\.)(router|gate)\.(layer|classifier|proj|wg)$")
HEAD = re.compile(r"(^|[._])(head|classifier|cls|predictions)\.|(^|\.)(output|proj_out|decoder)$")
IN_NUMBERED_LAYER = re.compile(r"\.\d+\.|^\d+\.")
LINEAR = re.compile(r"proj|linear|dense|fc|mlp", re.IGNORECASE)
CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")

# Layers of one module that servers join into one matrix, with one encoding and one global scale.
FUSED = (
    "q_proj k_proj v_proj b_proj f_a_proj",
    "query key value",
    "to_q to_k to_v",
    "wq wk wv",
    "gate_proj up_proj",
    "w1 w3",
    "q_a_proj kv_a_proj_with_mqa kv_proj",
    "wq_a wkv_a_with_mqa wkv",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
)
FUSED_AS = {layer: group for group in FUSED for layer in group.split()}
SUFFIX = ".weight"


def layer_of(name: str) -> str:
    return name.removesuffix(SUFFIX)


def is_layer_weight(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(SUFFIX)


def not_linear(tensors: Mapping[str, Tensor], *, has_config: bool) -> dict[str, Reason]:
    """The matrices whose names say that they should stay wide, or leave their class in doubt."""
    # GPT-2's Conv1D has the names of other models' linear layers, and is stored transposed.
    transposed = any(
        name.endswith(("c_attn.weight", "c_fc.weight")) and tensor.shape[0] < tensor.shape[1]
        for name, tensor in tensors.items()
        if is_layer_weight(tensor)
    )
    found = {}
    for name, tensor in tensors.items():
        if not is_layer_weight(tensor):
            continue
        layer = layer_of(name)
        last = next((part for part in reversed(layer.split(".")) if not part.isdecimal()), "")
        kind = next((k for k, pattern in ROLE_PATTERNS.items() if pattern.fullmatch(last)), None)
        if ROUTER.search(layer):
            kind = Unscaled.ROUTER
        elif transposed and last in CONV1D:
            kind = Unscaled.CONV1D
        elif f"{name}_integer" in tensors:  # I-BERT's layers are of a class of their own
            kind = Unscaled.NOT_LINEAR
        elif not kind and not IN_NUMBERED_LAYER.search(layer):
            if HEAD.search(layer):
                kind = Unscaled.HEAD
            elif has_config and not LINEAR.search(last) and f"{layer}.bias" not in tensors:
                kind = Unscaled.UNKNOWN
        if kind:
            found[name] = Reason(kind)
    return found


def fused_group(name: str) -> tuple[str, str]:
    """The same for weights that are joined into one matrix."""
    module, _, layer = layer_of(name).rpartition(".")
    return module, FUSED_AS.get(layer, layer)


def alike_group(name: str) -> tuple[str, str]:
    """The same for weights that need one encoding: fused ones, and all experts of a layer."""
    module, found, _ = name.partition(".experts.")
    return (module, found) if found else fused_group(name)
