"""The workload of a model whose loader has its own tokenizer and processors."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from narrowcast.errors import InputError
from narrowcast.options import Checks
from narrowcast.storage.pictures import in_rgb
from narrowcast.verify.workloads import scenes, sound
from narrowcast.verify.workloads.costs import output_bytes
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Feeds, Result, Step
from narrowcast.verify.workloads.recording import RECORDED_BYTES
from narrowcast.verify.workloads.samples import MEDIA, Given, Loose, Unsuited, find, passed_over
from narrowcast.verify.workloads.surroundings import read_text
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
    calls, notes = _given(processor, checks)
    episodes, size = [], 0
    for sample, feeds in calls:
        try:
            step = Step(feeds, run(feeds))
        except CannotRun as error:
            raise CannotRun(f"on {sample.origin}, {error}") from None
        episodes.append(Episode("given", [step]))
        if (size := size + output_bytes(step.result)) > RECORDED_BYTES:
            limit = f"the model's outputs pass the limit of {RECORDED_BYTES >> 30} GiB"
            raise InputError(f"--inputs: {limit}; give fewer or shorter samples")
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


def _given(processor: Processor, checks: Checks) -> tuple[list[tuple[Given, Feeds]], list[str]]:
    samples, unknown = find(checks.inputs, [processor.main_input], None)
    calls, refusals = [], []
    for sample in samples:
        for content in _contents(sample):
            try:
                calls += [(sample, feeds) for feeds in processor.feeds(content, given=True)]
            except Unsuited as error:
                refusals.append((sample, Unsuited(f"{sample.origin}: {error}")))
                break
            except InputError as error:
                raise InputError(f"{sample.origin}: {error}") from None
    taken = {id(sample.sample) for sample, _ in calls}
    for sample, refusal in refusals:
        if id(sample.sample) not in taken:
            refusal.sample = sample.sample
            raise refusal
    notes = passed_over(unknown, "not a kind of file that narrowcast reads")
    unused = [sample.origin for sample, _ in refusals]
    return calls, notes + passed_over(unused, "the model runs on the other files")


def _contents(sample: Given) -> Iterator[Content]:
    if not isinstance(path := sample.content, Path):
        yield path
    elif (medium := MEDIA[path.suffix.lower()]) == "pictures":
        yield in_rgb(path)
    elif medium == "sound":
        clip = sound.read(path)
        count = -(-len(clip.samples) // (sound.LONGEST_CALL * clip.rate))
        yield from (sound.Sound(part, clip.rate) for part in np.array_split(clip.samples, count))
    elif text := "\n".join(read_text(path).strip().splitlines()):
        paragraphs = re.split(r"\n\s*\n", text)
        yield from paragraphs if len(paragraphs) > 1 else text.splitlines()
    else:
        raise InputError(f"{path}: holds no text, so it would verify nothing; give some")


def _built_in(media: Collection[str]) -> Iterator[Content]:
    if "text" in media:
        yield from (*WRITTEN, *SPOKEN)
    for number in range(len(SPOKEN)):
        if "pictures" in media:
            yield Image.fromarray(np.asarray(scenes.scene(number, 480, 640)).astype(np.uint8))
        if "sound" in media:
            yield sound.speech(number)
