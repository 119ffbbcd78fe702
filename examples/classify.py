"""Classify a picture with a float16 ONNX model that was trained on ImageNet.

narrowcast convert resnet50.onnx --io convert
python classify.py resnet50.fp16.onnx cat.jpg
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime

import narrowcast

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("picture")
parser.add_argument("--size", type=int, help="for a model that leaves the size open")
parser.add_argument("--labels", type=Path, help="a file with each class's name on a line")
arguments = parser.parse_args()

# The model's input decides the size, the layout and the type.
batch = narrowcast.image(
    arguments.picture, like=arguments.model, size=arguments.size, fit="crop", mean=MEAN, std=STD
)
session = onnxruntime.InferenceSession(arguments.model)
outputs = session.run(None, {session.get_inputs()[0].name: batch})

# A sum of exponentials needs more range and precision than float16 has.
logits = narrowcast.cast(outputs[0], "float32").ravel()
chances = np.exp(logits - logits.max())
chances /= chances.sum()

labels = arguments.labels and arguments.labels.read_text(encoding="utf-8-sig").splitlines()
for index in np.argsort(-chances)[:5]:
    print(f"{chances[index]:6.1%}  {labels[index] if labels else f'class {index}'}")
