"""Text, pictures and speech as the inputs of a transformers model, by the folder's own settings."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints.runner import NotRun
from narrowcast.formats.checkpoints.states import tensor_of, torch_of
from narrowcast.options import Sample
from narrowcast.storage.pictures import in_rgb
from narrowcast.verify.workloads import samples, scenes, sound
from narrowcast.verify.workloads.samples import MEDIA, Given, Unsuited
from narrowcast.verify.workloads.surroundings import read_text
from narrowcast.verify.workloads.text import SPOKEN, WRITTEN

type Batch = dict[str, Any]

MEDIUM_OF = {
    "input_ids": "text",
    "pixel_values": "pictures",
    "input_values": "sound",
    "input_features": "sound",
}
COUNT = 2  # of the built-in samples
LONGEST_TEXT, LONGEST_ANSWER, RANDOM_TOKENS = 512, 48, 128  # tokens
MOST_BATCHES = 32  # their outputs are all held in memory


class Batches:
    def __init__(self, model: Any, home: Path) -> None:
        self._config, self._home, self._main = model.config, home, model.main_input_name
        self._takes = inspect.signature(model.forward).parameters.keys()
        self._helper = cache(self._load_helper)

    def choices(self, inputs: Sequence[Sample]) -> list[list[Batch]]:
        """Sets of batches to try in turn, the one that reaches most of the model first."""
        if inputs:
            batches = [
                b for one in samples.find(inputs, [self._main], None)[0] for b in self._given(one)
            ]
            if len(batches) > MOST_BATCHES:
                raise InputError(
                    f"a checkpoint is run on at most {MOST_BATCHES} samples; give fewer"
                )
            return [batches]
        if self._main not in MEDIUM_OF:
            raise NotRun(f"no samples are known for its input {self._main!r}; give --inputs")
        plain = [self._made(MEDIUM_OF[self._main], number) for number in range(COUNT)]
        if {"input_ids", "pixel_values"} <= self._takes:
            with suppress(Exception):  # each family has rules of its own for a picture in a text
                return [[*map(self._captioned, range(COUNT))], plain]
        return [plain]

    def _made(self, medium: str, number: int) -> Batch:
        if medium == "text":
            return self._completed(self._text(WRITTEN[number % len(WRITTEN)], number), number)
        if medium == "sound":
            return self._completed(self._sound(sound.speech(number)), number)
        return self._completed(self._picture(_scene(number)), number)

    def _given(self, one: Given) -> list[Batch]:
        if not isinstance(path := one.content, Path):
            arrays = path if isinstance(path, Mapping) else {self._main: path}
            if not arrays.keys() <= self._takes:
                raise _unsuited(one, f"holds {list(arrays)}, but the model takes {self._main!r}")
            batch = {name: torch_of(tensor_of(name, values)) for name, values in arrays.items()}
            if not all(values.numel() for values in batch.values()):
                raise InputError(
                    f"{one.origin}: has no rows, so it would verify nothing; "
                    "give a sample with data"
                )
            return [self._completed(batch, 0)]
        medium = MEDIA[path.suffix.lower()]
        helper = {"text": "Tokenizer", "sound": "FeatureExtractor"}.get(medium, "ImageProcessor")
        if medium != MEDIUM_OF.get(self._main) or not self._helper(helper):
            raise _unsuited(one, f"{self._home} has no settings that make its input from {medium}")
        if medium == "sound":
            return [self._completed(self._sound(sound.read(path)), 0)]
        if medium == "pictures":
            return [self._completed(self._picture(in_rgb(path)), 0)]
        if not (text := "\n".join(read_text(path).strip().splitlines())):
            raise InputError(
                f"{path}: holds no text, so it would verify nothing; give a file with some"
            )
        parts = re.split(r"\n\s*\n", text)
        step = -(-len(parts) // (MOST_BATCHES // 4))  # many short paragraphs share a batch
        joined = ("\n\n".join(parts[at : at + step]) for at in range(0, len(parts), step))
        return [self._completed(self._text(part, 0), 0) for part in joined]

    def _completed(self, batch: Batch, number: int) -> Batch:
        """With what a decoder has said so far, and without what the model does not take."""
        if self._config.is_encoder_decoder and "decoder_input_ids" in self._takes:
            said = self._text(SPOKEN[number % len(SPOKEN)], number)["input_ids"][:, :LONGEST_ANSWER]
            start = self._setting("decoder_start_token_id") or 0
            if said[0, 0] != start:
                said = torch.cat([torch.tensor([[start]]), said], 1)
            batch = {"decoder_input_ids": said} | batch
        return {name: values for name, values in batch.items() if name in self._takes}

    def _text(self, text: str, number: int) -> Batch:
        vocabulary = self._setting("vocab_size") or 2
        # Some families keep two positions for padding.
        length = min((self._setting("max_position_embeddings") or 0) - 2, LONGEST_TEXT)
        length = length if length > 0 else LONGEST_TEXT
        if tokenizer := self._helper("Tokenizer"):
            ids = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
            if ids.numel() and ids.max() < vocabulary:
                return {"input_ids": ids}
        ids = np.random.default_rng(number).integers(0, vocabulary, (1, min(length, RANDOM_TOKENS)))
        if (start := self._setting("bos_token_id")) is not None and start < vocabulary:
            ids[0, 0] = start
        return {"input_ids": torch.from_numpy(ids)}

    def _picture(self, picture: Image.Image) -> Batch:
        if processor := self._helper("ImageProcessor"):
            return dict(processor(images=picture, return_tensors="pt"))
        vision = getattr(self._config, "vision_config", None) or self._config
        size = np.broadcast_to(getattr(vision, "image_size", None) or 224, 2).tolist()
        levels = np.asarray(picture.resize(size[::-1]), np.float32) / 127.5 - 1
        channels = np.arange(getattr(vision, "num_channels", 3)) % 3
        return {"pixel_values": torch.from_numpy(levels.transpose(2, 0, 1)[channels][None])}

    def _sound(self, clip: sound.Sound) -> Batch:
        extractor = self._helper("FeatureExtractor")
        if not extractor and self._main != "input_values":
            raise NotRun("it has no preprocessor_config.json to prepare sound by; give --inputs")
        extractor = extractor or transformers.Wav2Vec2FeatureExtractor()
        rate = extractor.sampling_rate
        values = clip.at(rate)[: sound.LONGEST_CALL * rate]
        return dict(extractor(values, sampling_rate=rate, return_tensors="pt"))

    def _captioned(self, number: int) -> Batch:
        processor, text = self._helper("Processor"), WRITTEN[0]
        if marker := getattr(processor, "image_token", None):
            both = processor(text=f"{marker}{text}", images=_scene(number), return_tensors="pt")
            return self._completed(dict(both), number)
        return self._completed(self._text(text, number) | self._picture(_scene(number)), number)

    def _setting(self, name: str) -> int | None:
        parts = (self._config.get_text_config(decoder=True), self._config)
        return next((v for part in parts if type(v := getattr(part, name, None)) is int), None)

    def _load_helper(self, kind: str) -> Any:
        """The folder's tokenizer or processor, if it has one that needs no code of its own."""
        needs = ("tokenizer*", "vocab*", "*.model") if kind == "Tokenizer" else ("*processor*",)
        if any(any(self._home.glob(pattern)) for pattern in needs):
            with suppress(Exception):
                return getattr(transformers, f"Auto{kind}").from_pretrained(
                    self._home, trust_remote_code=False, local_files_only=True
                )
        return None


def _scene(number: int) -> Image.Image:
    return Image.fromarray(np.asarray(scenes.scene(number, 480, 640)).astype(np.uint8))


def _unsuited(one: Given, cause: str) -> Unsuited:
    error = Unsuited(f"{one.origin}: {cause}; give its arrays in a .npz file")
    error.sample = one.sample
    return error
