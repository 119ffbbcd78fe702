"""The workload of a model whose loader has its own tokenizer and processors."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from narrowcast.errors import InputError
from narrowcast.options import Checks
from narrowcast.storage.pictures import in_rgb
from narrowcast.verify.workloads import scenes, sound
from narrowcast.verify.workloads.costs import Memory
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Feeds, Result, Step
from narrowcast.verify.workloads.samples import MEDIA, Given, Loose, find, suited, texts
from narrowcast.verify.workloads.text import SPOKEN, WRITTEN

type Content = str | Image.Image | sound.Sound | Loose
type Run = Callable[[Feeds], Result]


class Processor(Protocol):
    main_input: str
    media: set[str]  # the values of `MEDIA` that the model takes

    def feeds(self, content: Content, *, given: bool) -> list[Feeds]:
        """Calls that hold all of the content. Raises `InputError` or `CannotRun`."""


def record(processor: Processor, run: Run, checks: Checks) -> tuple[list[Episode], list[str]]:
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
        yield from (sound.Sound(part, clip.rate) for part in np.array_split(clip.samples, count))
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
