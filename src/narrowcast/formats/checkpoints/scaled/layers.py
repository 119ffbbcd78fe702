"""Which tensors are the weights of linear layers, and which of those a server fuses.

Loaders apply scales only in linear layers, and would take any other layer's codes for its weights.
A checkpoint does not state its layers' classes, so a tensor in doubt stays wide.
"""

import re
from collections.abc import Collection, Mapping

from msgspec import Struct

from narrowcast.formats.checkpoints.scaled.loaders import BUILT_PLAIN, FUSED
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
    LOADER = "{subject} applies no scales to it"
    RAGGED = "its rows are not whole blocks of {subject}"
    LONG_ROWS = "its rows are longer than {subject} values"
    NONFINITE = "holds NaN or infinity, which would spoil the values that share its scale"
    STACKED = "experts in one tensor, which loaders of this model take only unscaled"
    FUSED = "servers fuse it with a layer that stays wide"


class KnownLayers(Struct, frozen=True):
    """What transformers says of a model. It is empty where transformers was not asked."""

    linear: Collection[str] = ()  # every linear layer, by the name that it is loaded under
    # The layer of each stored weight that it loads. None unless that is a linear one, which takes
    # the weight as it is and shares it with no other.
    of_weight: Mapping[str, str | None] = {}


# By the last part of a layer's name that is not a number.
ROLES = {
    Unscaled.ROUTER: re.compile(r"gate|.*router.*|.*expert_gate|gating|wg"),
    Unscaled.HEAD: re.compile(
        r"(.*_)?heads?|classifier|score|qa_outputs|embed_out|output_(layer|projection)"
        r"|vocab_projector"
    ),
    Unscaled.EMBEDDING: re.compile(
        r"(?!.*(proj|linear|dense)).*(emb|token|codebook|bias|table|position).*|w[tp]e|shared"
    ),
    Unscaled.NORM: re.compile(r".*norm\d*|ln(_.*|\d*)"),
}
# By the whole name. A head's names mean other things inside a numbered layer.
ROUTER = re.compile(r"(^|\.)(router|gate)\.(layer|classifier|proj|wg)$")
HEAD = re.compile(r"(^|[._])(head|classifier|cls|predictions)\.|(^|\.)(output|proj_out|decoder)$")
LINEAR = ("proj", "linear", "dense", "fc", "mlp")  # within the last part
CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")
FUSED_AS = {layer: group for group in FUSED for layer in group}
SUFFIX = ".weight"


def layer_of(name: str) -> str:
    return name.removesuffix(SUFFIX)


def is_layer_weight(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(SUFFIX)


def not_linear(
    tensors: Mapping[str, Tensor], known: KnownLayers, *, has_config: bool
) -> dict[str, Reason]:
    """The matrices that should stay wide, by their names or by what transformers says."""
    matrices = {name: tensor for name, tensor in tensors.items() if is_layer_weight(tensor)}
    # GPT-2's Conv1D has the names of other models' linear layers, and is stored transposed.
    has_conv1d = any(
        name.endswith(("c_attn.weight", "c_fc.weight")) and tensor.shape[0] < tensor.shape[1]
        for name, tensor in matrices.items()
    )
    found = {}
    for name in matrices:
        parts = (layer := layer_of(name)).split(".")
        last = next((part.lower() for part in reversed(parts) if not part.isdecimal()), "")
        in_block = any(part.isdecimal() for part in parts[:-1])
        role = next((kind for kind, pattern in ROLES.items() if pattern.fullmatch(last)), None)
        looks_linear = in_block or f"{layer}.bias" in tensors or any(w in last for w in LINEAR)
        if ROUTER.search(layer):
            found[name] = Reason(Unscaled.ROUTER)
        elif has_conv1d and last in CONV1D:
            found[name] = Reason(Unscaled.CONV1D)
        elif role or (not in_block and HEAD.search(layer)):
            found[name] = Reason(role or Unscaled.HEAD)
        elif layer.endswith(BUILT_PLAIN):
            found[name] = Reason(Unscaled.LOADER, "vLLM")
        elif name in known.of_weight:
            if not known.of_weight[name]:
                found[name] = Reason(Unscaled.LOADER, "transformers")
        elif f"{name}_integer" in tensors:  # I-BERT's layers are of a class of their own
            found[name] = Reason(Unscaled.NOT_LINEAR)
        elif has_config and not looks_linear:
            found[name] = Reason(Unscaled.UNKNOWN)
    return found


def fused_group(name: str) -> tuple[str, tuple[str, ...]]:
    """A weight's module, and the layers there that a server joins with it."""
    module, _, layer = layer_of(name).rpartition(".")
    return module, FUSED_AS.get(layer, (layer,))


def alike_group(name: str) -> tuple[str, tuple[str, ...]]:
    """The same for weights that need one encoding: fused ones, and all experts of a layer."""
    module, found, _ = name.partition(".experts.")
    return (module, (found,)) if found else fused_group(name)
