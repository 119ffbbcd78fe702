"""Export the tiny networks with optimum, in its own environment, to the folder that is given."""

import sys
from pathlib import Path

import transformers
from optimum.exporters.onnx import onnx_export_from_model
from support.networks import FRAMES, network

TASKS = {
    "bert": "feature-extraction",
    "llama": "text-generation-with-past",
    "t5": "text2text-generation-with-past",
    "whisper": "automatic-speech-recognition-with-past",
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, task in TASKS.items():
        settings = {"task": task, "do_validation": False, "nb_max_frames": FRAMES}
        onnx_export_from_model(network(name), root / name, **settings)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=FRAMES // 100)
    extractor.save_pretrained(root / "whisper")
