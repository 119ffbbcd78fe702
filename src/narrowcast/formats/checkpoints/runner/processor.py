"""Text, pictures and sound as the arguments of a transformers model, by the folder's settings."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints.in_memory import array_of, tensor_of
from narrowcast.formats.checkpoints.runner.architecture import Architecture, contained
from narrowcast.options import Checks
from narrowcast.storage.pictures import in_rgb
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import scenes, sound
from narrowcast.verify.workloads.costs import Memory
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Feeds, Result, Step
from narrowcast.verify.workloads.samples import MEDIA, Given, Loose, Unsuited, find, suited, texts
from narrowcast.verify.workloads.sound import Sound
from narrowcast.verify.workloads.text import LONGEST_TEXT, SPOKEN, WRITTEN

type Content = str | Image.Image | Sound | Loose

MEDIUM_OF = {
    "input_ids": "text",
    "pixel_values": "pictures",
    "input_values": "sound",
    "input_features": "sound",
}


class Processor:
    def __init__(self, architecture: Architecture, home: Path) -> None:
        self._architecture, self._home = architecture, home
        self._takes = inspect.signature(architecture.skeleton.forward).parameters.keys()
        self._helper = cache(self._load_helper)
        self.main_input: str = architecture.skeleton.main_input_name
        self.media = {MEDIUM_OF[name] for name in self._takes & MEDIUM_OF.keys()}

    def feeds(self, content: Content, *, given: bool) -> list[Feeds]:
        """Calls that hold all of the content. Raises `InputError` or `CannotRun`."""
        calls: list[Mapping[str, Any]]
        with contained("no inputs can be made for it"):
            match content:
                case str():
                    calls = [{"input_ids": ids} for ids in self._tokens(content, given)]
                case Image.Image():
                    calls = [self._picture(content, given)]
                case Sound():
                    calls = [self._sound(content, given)]
                case _:
                    calls = [self._arrays(content)]
            return [self._completed(call) for call in calls]

    def _completed(self, call: Mapping[str, Any]) -> Feeds:
        """With what a decoder has said so far, and without what the model does not take."""
        feeds = {name: np.asarray(x) for name, x in call.items() if name in self._takes}
        if self._architecture.config.is_encoder_decoder and "decoder_input_ids" in self._takes:
            said = self._tokens(SPOKEN[0], False)[0]
            start = self._architecture.setting("decoder_start_token_id") or 0
            said = said if said[0, 0] == start else np.insert(said, 0, start, 1)
            feeds.setdefault("decoder_input_ids", said)
        return feeds

    def _arrays(self, content: Mapping[str, Any] | Array) -> Feeds:
        arrays = content if isinstance(content, Mapping) else {self.main_input: content}
        if not arrays.keys() <= self._takes:
            raise Unsuited(f"holds {list(arrays)}, but the model takes {self.main_input!r}")
        feeds = {name: array_of(tensor_of(name, values)) for name, values in arrays.items()}
        if not all(values.size for values in feeds.values()):
            raise InputError("has no rows, so it would verify nothing; give a sample with data")
        return feeds

    def _tokens(self, text: str, given: bool) -> list[Array]:
        """A text that is too long for one call is halved. Only a built-in one may be made up."""
        vocabulary = self._architecture.setting("vocab_size") or 2
        positions = self._architecture.setting("max_position_embeddings") or LONGEST_TEXT
        longest = min(positions - 2, LONGEST_TEXT)  # some families keep two positions for padding
        tokenizer = self._helper_for("text", "Tokenizer", given)
        ids = np.array([tokenizer(text).input_ids if tokenizer else []], np.int64)
        if not (ids.size and ids.max() < vocabulary):
            if given:
                fault = f"the token {ids.max()}" if ids.size else "no tokens"
                raise InputError(
                    f"the tokenizer gives {fault} for {text[:40]!r}, and the model's vocabulary "
                    f"has {vocabulary}; leave that text out"
                )
            random = np.random.default_rng(len(text))
            ids = random.integers(vocabulary, size=(1, min(len(text) // 4, longest)))
            start = self._architecture.setting("bos_token_id")
            if start is not None and start < vocabulary:
                ids[0, 0] = start
        if ids.size <= longest or len(text) < 2:
            return [ids]
        middle = len(text) // 2
        cut = max(text.rfind(" ", middle // 2, middle), 0) or middle
        return self._tokens(text[:cut], given) + self._tokens(text[cut:], given)

    def _picture(self, picture: Image.Image, given: bool) -> Mapping[str, Any]:
        if both := self._in_text("image_token", images=picture):
            return both
        caption = {"input_ids": self._tokens(WRITTEN[0], False)[0]} if "text" in self.media else {}
        if processor := self._helper_for("pictures", "ImageProcessor", given):
            return caption | dict(processor(images=picture, return_tensors="pt"))
        config = self._architecture.config
        vision = getattr(config, "vision_config", None) or config
        size = np.broadcast_to(getattr(vision, "image_size", None) or 224, 2).tolist()
        levels = np.asarray(picture.resize(size[::-1]), np.float32) / 127.5 - 1
        channels = np.arange(getattr(vision, "num_channels", 3)) % 3
        return caption | {"pixel_values": levels.transpose(2, 0, 1)[channels][None]}

    def _sound(self, clip: Sound, given: bool) -> Mapping[str, Any]:
        extractor = self._helper_for("sound", "FeatureExtractor", given)
        if not extractor and "input_values" not in self._takes:
            raise CannotRun("it has no preprocessor_config.json to prepare sound by; give --inputs")
        extractor = extractor or transformers.Wav2Vec2FeatureExtractor()
        values = clip.at(rate := extractor.sampling_rate)
        both = self._in_text("audio_token", audio=values)
        return both or dict(extractor(values, sampling_rate=rate, return_tensors="pt"))

    def _in_text(self, marker: str, **medium: Any) -> Mapping[str, Any] | None:
        """For a language model that has a token for the place of a picture or of sound."""
        if "text" in self.media and (token := getattr(self._helper("Processor"), marker, None)):
            text = f"{token}{WRITTEN[0]}"
            return dict(self._helper("Processor")(text=text, return_tensors="pt", **medium))
        return None

    def _helper_for(self, medium: str, kind: str, given: bool) -> Any:
        """The user's samples are prepared only as the folder says, and never by a guess."""
        if given and not (medium in self.media and self._helper(kind)):
            raise Unsuited(
                f"{self._home} has no settings that make its input from {medium}; "
                "give its arrays in a .npz file"
            )
        return self._helper(kind)

    def _load_helper(self, kind: str) -> Any:
        """The folder's tokenizer or processor, if it has one that needs no code of its own."""
        needs = ("tokenizer*", "vocab*", "*.model") if kind == "Tokenizer" else ("*processor*",)
        if any(any(self._home.glob(pattern)) for pattern in needs):
            with suppress(Exception):
                return getattr(transformers, f"Auto{kind}").from_pretrained(
                    self._home, trust_remote_code=False, local_files_only=True
                )
        return None


def record(
    processor: Processor, run: Callable[[Feeds], Result], checks: Checks
) -> tuple[list[Episode], list[str]]:
    """An episode for each call on the user's samples, then on the built-in ones, and notes."""
    notes: list[str] = []
    samples = find(checks.inputs, [processor.main_input], None, notes)
    episodes, memory = [], Memory()
    for sample, calls in suited(samples, partial(_calls, processor), checks, notes):
        try:
            episodes += [
                Episode("given", [memory.held(Step(feeds, run(feeds)))]) for feeds in calls
            ]
        except CannotRun as error:
            raise CannotRun(f"on {sample.origin}, {error}") from None
    failure = CannotRun(f"no samples are known for {processor.main_input!r}; give --inputs")
    for content in _built_in(processor.media):
        try:
            made = processor.feeds(content, given=False)
            episodes += [Episode("synthetic", [Step(feeds, run(feeds))]) for feeds in made]
        except CannotRun as error:  # such as text alone, for a model that also needs a picture
            failure = error
    if not episodes:
        raise failure
    return episodes, notes


def _calls(processor: Processor, sample: Given) -> list[Feeds]:
    contents = list(_contents(sample))
    try:
        return [feeds for content in contents for feeds in processor.feeds(content, given=True)]
    except InputError as error:
        raise type(error)(f"{sample.origin}: {error}") from None


def _contents(sample: Given) -> Iterator[Content]:
    if not isinstance(path := sample.content, Path):
        yield path
    elif (medium := MEDIA[path.suffix.lower()]) == "pictures":
        yield in_rgb(path)
    elif medium == "sound":
        clip = sound.read(path)
        count = -(-len(clip.samples) // (sound.LONGEST_CALL * clip.rate))
        yield from (Sound(part, clip.rate) for part in np.array_split(clip.samples, count))
    else:
        yield from texts(path)


def _built_in(media: Collection[str]) -> Iterator[Content]:
    if "text" in media:
        yield from (*WRITTEN, *SPOKEN)
    for number in range(len(SPOKEN)):
        if "pictures" in media:
            yield Image.fromarray(np.asarray(scenes.scene(number, 480, 640)).astype(np.uint8))
        if "sound" in media:
            yield sound.speech(number)
