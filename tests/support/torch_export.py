"""Export a tiny network with either of torch's exporters, as users' own scripts do."""

import torch
import transformers
from support.networks import network

CACHE = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def tokens(length):
    return torch.ones(2, length, dtype=torch.int64)


# For each input, an example and the names of its dynamic axes besides the batch.
INPUTS = {
    "bert": {name: (tokens(5), {1: "length"}) for name in ("input_ids", "attention_mask")},
    "resnet": {"pixel_values": (torch.zeros(2, 3, 64, 64), {})},
    "wav2vec2": {"input_values": (torch.zeros(2, 4000), {1: "samples"})},
    "llama": {
        "input_ids": (tokens(5), {1: "length"}),
        "attention_mask": (tokens(8), {1: "total"}),
        "position_ids": (tokens(5), {1: "length"}),
        **{f"past_key_values.{name}": (torch.zeros(2, 2, 3, 16), {2: "past"}) for name in CACHE},
    },
}
OUTPUTS = {"bert": ["last_hidden_state"], "llama": ["logits", *(f"present.{n}" for n in CACHE)]}


class TensorsOnly(torch.nn.Module):
    """Exporters take tensors by position, and know nothing of transformers' cache."""

    def __init__(self, name):
        super().__init__()
        self.network, self.names = network(name), list(INPUTS[name])

    def forward(self, *tensors):
        named = dict(zip(self.names, tensors, strict=True))
        past = [named.pop(name) for name in self.names if name.startswith("past")]
        if not past:
            return self.network(**named)[0]
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.network(**named, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(name, path, dynamo):
    examples = tuple(example for example, _ in INPUTS[name].values())
    axes = {input_name: {0: "batch", **named} for input_name, (_, named) in INPUTS[name].items()}
    if dynamo:
        settings = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    else:  # at an opset that spells out its norms, like most models on the hub
        settings = {"dynamic_axes": axes, "opset_version": 14}
    names = {"input_names": list(axes), "output_names": OUTPUTS.get(name, ["logits"])}
    torch.onnx.export(TensorsOnly(name).eval(), examples, path, dynamo=dynamo, **names, **settings)
