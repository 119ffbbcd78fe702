"""Recognising the tensors of a checkpoint that are not ordinary weights.

A small relative L2 error shows that a weight matrix survived rounding. It says nothing about a
table of frequencies or a variance, so these are pinned. Names and values can each reveal one.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.numeric.stats import RoundingStats, count_exponents
from narrowcast.options import Policy
from narrowcast.reasons import Reason, ReasonKind, Why
from narrowcast.storage.stream import scan
from narrowcast.storage.tensor import Computed, Tensor


class Role(ReasonKind):
    FREQUENCIES = "rotary frequencies, whose error grows with the position"
    SCHEDULE = "a noise schedule"
    TABLE = "a computed table, such as frequencies or a schedule"
    VARIANCE = "variances or the like, whose smallest values matter most"
    OPTIMIZER = "the state of an optimizer"
    ROUTER_BIAS = "a router's bias, where small differences choose the experts"
    LEVEL = "small differences around a large level"
    DECAY = "decays close to 1"
    FLOAT32_LAYER = "transformers keeps it in float32"
    DELIBERATE = "the 16-bit checkpoint keeps it in {subject} on purpose"
    VECTOR = "a norm or bias, which {subject} is too coarse for"


WORDS = {  # the last part of a name; for an optimizer, any part
    Role.FREQUENCIES: r"\w*(inv_freq|freqs|frequencies|timescales)\w*|(rope|rotary)_\w*freq\w*",
    Role.SCHEDULE: r"\w*(alphas?_(cumprod|bar)|snr)\w*|(log_)?(alpha|beta|sigma)s|timesteps"
    r"|posterior_\w+",
    Role.VARIANCE: r"\w*_(var|variance|std)|var|variance|std|logvar",
    Role.ROUTER_BIAS: r"\w*(correction|expert|router|routing|balance)_bias",
    Role.FLOAT32_LAYER: r"A_log|dt_bias|time_decay|time_first|sinks",
    Role.OPTIMIZER: r"(max_)?exp_(avg|inf)\w*|momentum(_buffer)?|(square|grad)_avg|acc_delta"
    r"|adamw?(_[mv])?|optim(izer)?s?(_states?(_dict)?)?|opt_state|(global_)?step",
}
WORD = re.compile("|".join(f"(?P<{role.name}>{words})" for role, words in WORDS.items()), re.I)
ONE_DIGIT = str.maketrans("123456789", "0" * 9)
MIXTURES = ("experts", "gate", "router")
ROUTER = re.compile(r"(^|\.)((mlp|moe|\w+_moe|ffn|feed_forward)\.gate|router)\.(weight|bias)$")

# The last part of a name, in GPTQ, AWQ, bitsandbytes, compressed-tensors, FP8, ModelOpt, MLX, HQQ,
# quanto, AQLM, EXL and PyTorch's own quantized checkpoints.
CODES = re.compile(r"weight|packed|codes|blocks|zeros|trellis|kernel|^W_q$|^_data$")
MASKS = re.compile(r"mask|^bias$")  # old attention buffers are bytes, and are no codes
SCALES = re.compile(  # beside codes, in their module
    r"scale|zero|absmax|quant_map|quant_state|codebook|offset|shift|^(biases|SCB|suh|svh)$"
)
LONE_SCALES = re.compile(r"^((weight|input|output|[qkv]|kv|prob)_scale\w*|_amax|_scale)$")
PACKED_MARK = ".absmax"  # bitsandbytes may store its codes as floats, with this beside them

MOSTLY = 2 / 3  # of a checkpoint's values are 16-bit, so its wider tensors are deliberate
SHORTEST_TABLE, LONGEST_TABLE = 8, 1 << 20  # eight random values are sorted once in 20,000
LOST_BITS = 4  # so far below the smallest normal value, a value counts as damaged
DAMAGED_SHARE = 1e-3


def pins(tensors: Sequence[Tensor], policy: Policy) -> dict[str, Reason]:
    """What the names, types and shapes of one model's tensors say must stay as it is."""
    if len(tensors) < 2:  # a lone tensor is the very thing that the user wants converted
        return {}
    found = {}
    for tensor, reason in (*_vectors(tensors, policy), *_deliberate(tensors), *named(tensors)):
        target = policy.target_of(tensor.format)
        if tensor.format and target and target.bits <= tensor.format.bits:
            found[tensor.name] = reason
    return found | _quantized(tensors)


def named(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Reason]]:
    names = [tensor.name for tensor in tensors]
    found = [(tensors[index], _words(names[index])) for index in suspects(names)]
    has_experts = any("experts" in words for _, words in found)
    for tensor, words in found:
        role = _role_of_word(words[-1])
        if Role.OPTIMIZER in map(_role_of_word, words):
            role = Role.OPTIMIZER
        elif has_experts and not role and ROUTER.search(tensor.name):
            role = Role.ROUTER_BIAS if words[-1] == "bias" else Role.FLOAT32_LAYER
        is_wide = tensor.format is FLOAT32 if role is Role.FLOAT32_LAYER else is_wide_float(tensor)
        if role and is_wide:
            yield tensor, Reason(role)


def suspects(names: Sequence[str]) -> list[int]:
    """The indices of the names with a word that `named` looks for. Most files have none."""
    # Names mostly differ in their numbers alone, which no pattern tells apart.
    distinct = set("\n".join(names).translate(ONE_DIGIT).split("\n"))
    telling = {w for w in set(_words(".".join(distinct))) if w in MIXTURES or _role_of_word(w)}
    words = (_words(name.translate(ONE_DIGIT)) for name in (names if telling else ()))
    return [index for index, own in enumerate(words) if telling.intersection(own)]


def is_one_signed(stats: RoundingStats) -> bool:
    """Trained weights have both signs, and every kind that `by_values` knows has one."""
    return stats.lowest >= 0 or stats.highest <= 0


def by_values(tensor: Tensor, stats: RoundingStats, target: Format) -> Reason | None:
    """What the values of a tensor reveal, given how they round to `target`."""
    if not (is_one_signed(stats) and stats.squared_error and is_wide_float(tensor)):
        return None
    if stats.lowest >= 0 and _damaged_share(tensor, stats, target) > DAMAGED_SHARE:
        return Reason(Role.VARIANCE)
    if not (_is_vector(tensor) and SHORTEST_TABLE <= tensor.count <= LONGEST_TABLE):
        return None
    least, spread = min(abs(stats.lowest), abs(stats.highest)), stats.highest - stats.lowest
    if least > 2 and 0 < spread < least / 4:  # the scales of a norm are near 1, or vary more
        return Reason(Role.LEVEL)
    if stats.lowest > 0.5 and 0 < 1 - stats.highest < 8 * target.roundoff:
        return Reason(Role.DECAY)
    return Reason(Role.TABLE) if _is_sorted_curve(tensor) else None


def _damaged_share(tensor: Tensor, stats: RoundingStats, target: Format) -> float:
    """The share of the values that are too small to keep most of their precision."""
    limit, source = target.smallest_normal / 2**LOST_BITS, tensor.format
    if stats.smallest >= limit or not source or target.bits < 16:
        return 0.0

    def count(_: int, data: memoryview) -> int:
        [exponents] = count_exponents(data, [len(data) // source.itemsize], source)
        return sum(many for exponent, many in exponents.items() if exponent < math.log2(limit))

    return sum(scan([tensor], count)[0]) / tensor.count


def _is_sorted_curve(tensor: Tensor) -> bool:
    """Whether the values rise or fall throughout, in steps of different sizes."""
    with np.errstate(all="ignore"):
        steps = np.diff(tensor.read().ravel().astype(np.float64))
        against, along = sorted([np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)])
        if against > len(steps) // 32 or along < len(steps) / 2:  # a table may be stored twice
            return False
        return bool(np.ptp(steps) > 0.1 * np.abs(steps).max())


def _deliberate(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Reason]]:
    floats = [t for t in tensors if is_wide_float(t) and not isinstance(t.data, Computed)]
    wide = [tensor for tensor in floats if tensor.itemsize > 2]
    if sum(t.count for t in wide) < (1 - MOSTLY) * sum(t.count for t in floats):
        yield from ((tensor, Reason(Role.DELIBERATE, tensor.stored_type)) for tensor in wide)


def _vectors(tensors: Sequence[Tensor], policy: Policy) -> Iterator[tuple[Tensor, Reason]]:
    """Under an 8-bit target, the norms and biases beside the matrices."""
    coarse = {s: t for s, t in policy.targets.items() if t.is_float and t.bits == 8 < s.bits}
    if coarse and not all(map(_is_vector, tensors)):
        for tensor in tensors:
            # Experts stack their biases in a matrix. GPT-2's `attn.bias` has more axes: a mask.
            is_bias = tensor.name.endswith("bias") and len(tensor.shape) <= 2
            if tensor.format in coarse and (is_bias or _is_vector(tensor)):
                yield tensor, Reason(Role.VECTOR, coarse[tensor.format].name)


def codes(tensors: Sequence[Tensor]) -> list[str]:
    """The names of a quantized checkpoint's codes."""
    return [
        tensor.name.removesuffix(PACKED_MARK)
        for tensor in tensors
        if tensor.name.endswith(PACKED_MARK) or (not is_wide_float(tensor) and _holds_codes(tensor))
    ]


def _quantized(tensors: Sequence[Tensor]) -> dict[str, Reason]:
    """The scales of a quantized checkpoint, and its codes where they have a float type."""
    names, found = set(codes(tensors)), {}
    owners = names | {_split(name)[0] for name in names}
    for name in (tensor.name for tensor in tensors if names and is_wide_float(tensor)):
        owner, last = _split(name)
        if name in names:
            found[name] = Reason(Why.CODES)
        elif LONE_SCALES.match(last) or (owner in owners and SCALES.search(last)):
            found[name] = Reason(Why.SCALES)
    return found


def _holds_codes(tensor: Tensor) -> bool:
    last = _split(tensor.name)[1]
    if tensor.format is None:
        return tensor.type_name.startswith(("float", "void"))
    return not MASKS.search(last) if tensor.format.bits == 8 else bool(CODES.search(last))


@lru_cache(maxsize=1024)
def _role_of_word(word: str) -> Role | None:
    match = WORD.fullmatch(word[-100:])  # on a very long one, the patterns would take long
    return Role[match.lastgroup] if match and match.lastgroup else None


def _words(name: str) -> list[str]:
    return name.replace("/", ".").split(".")


def _split(name: str) -> tuple[str, str]:
    cut = max(name.rfind("."), name.rfind("/"))
    return name[: max(cut, 0)], name[cut + 1 :]


def _is_vector(tensor: Tensor) -> bool:
    return tensor.count == max(tensor.shape, default=1)


def is_wide_float(tensor: Tensor) -> bool:
    return tensor.format is not None and tensor.format.is_float and tensor.format.bits > 8
