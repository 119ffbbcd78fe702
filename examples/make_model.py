"""Write model.onnx: one attention block with random weights, and two classic float16 traps.

Its mask is the lowest float32, and its normalisation squares values and adds a tiny epsilon.
"""

from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
tiny_transformer (int64[batch,length] input_ids, int64[batch,length] attention_mask)
    => (float[batch,length,16] logits) {
    embedded = Gather(embedding, input_ids)
    squares = Mul(embedded, embedded)
    variance = ReduceMean <axes = [-1]> (squares)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    normalized = Div(embedded, deviation)

    queries = MatMul(normalized, query)
    keys = MatMul(normalized, key)
    values = MatMul(normalized, value)
    turned = Transpose <perm = [0, 2, 1]> (keys)
    scores = MatMul(queries, turned)
    row_mask = Unsqueeze(attention_mask, row_axis)
    visible = Cast <to = 9> (row_mask)
    bias = Where(visible, zero, lowest)
    masked = Add(scores, bias)
    attention = Softmax(masked)
    mixed = MatMul(attention, values)

    hidden = Add(mixed, embedded)
    logits = MatMul(hidden, head)
}
"""

random = np.random.default_rng(0)
shapes = {
    "embedding": (256, 48),
    "query": (48, 8),
    "key": (48, 8),
    "value": (48, 48),
    "head": (48, 16),
}
tensors = {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
tensors |= {"epsilon": np.float32(1e-12), "zero": np.float32(0), "lowest": np.finfo("f4").min}
tensors["row_axis"] = np.array([1])

model = onnx.parser.parse_model(GRAPH)
model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in tensors.items())
onnx.checker.check_model(model, full_check=True)
onnx.save(model, Path(__file__).with_name("model.onnx"))
