"""Text as token ids: by the tokenizer beside the model, or by an imitation of one."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.planning.weights import listed
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.chats import MARKER, Chat, chat_of
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.samples import texts
from narrowcast.verify.workloads.specs import InputKind, InputSpec

type Ids = list[int]
type Encode = Callable[[str, bool], Ids]  # of a text, with or without the special tokens round it

# What is said in speech/, as text and as phonemes.
SPOKEN = (
    " The last train left at a quarter past nine, so we walked home along the river, and talked"
    " about the weather.",
    " Please put six fresh oranges in the blue basket. Why does the kitchen clock always show the"
    " wrong time?",
)
PHONEMES = (
    "ðə lˈæst tɹˈeɪn lˈɛft ætə kwˈɔːtə pˈæst nˈaɪn, sˌəʊ wiː wˈɔːkt hˈəʊm ɐlˈɒŋ ðə ɹˈɪvə. ",  # noqa: RUF001
    "plˈiːz pˌʊt sˈɪks fɹˈɛʃ ˈɒɹɪndʒɪz ɪnðə blˈuː bˈæskɪt. wˌaɪ dˈʌz ðə klˈɒk ʃˈəʊ ðə tˈaɪm? ",  # noqa: RUF001
)
WRITTEN = (
    "Why does bread rise in a warm room, and how long should I wait before baking it? ",
    "On 14 May 2019, the council of Lower Marsh voted (7 to 2) to rebuild the old stone bridge.\n\n"
    '"It will cost $1,250,000," said the clerk, "but we can\'t wait." Die Brücke ist gesperrt.\n'
    "```python\ndef total(costs):\n    return sum(c * 1.2 for c in costs)  # with tax\n```\n"
    "Work began in the autumn, when the river was low. The masons numbered every stone, laid them "
    "out in a field, and found that three of the arches had been mended before, each time in a "
    "different way. Nobody had written it down. 谢谢! See notes.txt for more.\n",
)

SPECIAL_IDS = 4  # at each end of a vocabulary
LONGEST_TEXT = 2048  # tokens; longer samples are cut into pieces
LIMITS = ("model_max_length", "max_position_embeddings", "n_positions")


class Tokenizer(Struct, frozen=True):
    encode: Encode
    exact: bool  # gives the ids that the model's users get
    phonetic: bool = False


class Text:
    """The samples for one input of token ids."""

    def __init__(self, interface: Interface, spec: InputSpec) -> None:
        self.interface, self.spec, self.folder = interface, spec, interface.folder
        self.table_rows = graph_hints.table_rows(spec.value)
        self.rows = self.table_rows or self.folder.number("vocab_size") or 0
        self.padding = self.folder.number("pad_token_id", most=self.rows - 1) or 0

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if there is none, or if it is another model's."""
        try:
            content = self.folder.text("tokenizer.json")
            found = _loaded(content) if content else None
        except Exception:  # the library raises no narrower kind
            self.folder.damaged += filter(None, [self.folder.file("tokenizer.json")])
            found = None
        found = found or self._imitation()
        ids = found.encode(PHONEMES[0] if found.phonetic else WRITTEN[0], True) if found else []
        return found if ids and max(ids) < (self.table_rows or 1 << 31) else None

    @property
    def is_phonetic(self) -> bool:
        return bool(self.tokenizer and self.tokenizer.phonetic)

    @cached_property
    def outliers(self) -> Ids:
        return [] if self.is_phonetic else graph_hints.outlier_tokens(self.spec.value)

    @cached_property
    def frame(self) -> tuple[Ids, Ids]:
        """The special tokens that come before a text, and those after it."""
        if self.spec is self.interface.answer:
            return self._decoder_start(), []
        if not (tokenizer := self.tokenizer):
            return [], []
        if chat := self._chat:
            head = chat.start + chat.system + chat.before
            return tokenizer.encode(head, False), tokenizer.encode(chat.after, False)
        bare, whole = tokenizer.encode("a", False), tokenizer.encode("a", True)
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        at = at if bare else (len(whole) + 1) // 2
        return whole[:at], whole[at + len(bare) :]

    def sample(self, number: int, start: int, count: int, random: np.random.Generator) -> Ids:
        """`count` ids of a text with its special tokens, after the first `start`."""
        (before, after), end = self.frame, start + count
        if tokenizer := self.tokenizer:
            answers = self.spec is self.interface.answer
            words = (PHONEMES if tokenizer.phonetic else SPOKEN if answers else WRITTEN)[number % 2]
            body = list(islice(cycle(tokenizer.encode(words, False) or [0]), end))
            if (chat := self._chat) and not answers and 2 * len(before) > count:
                before = tokenizer.encode(chat.start + chat.before, False)  # leave room for words
        elif self.rows:
            # Real tokens are far from uniform: low ids are common, and special ones at the ends.
            common = np.exp(random.uniform(0, np.log(self.rows + 1), end)).astype(int) - 1
            special = random.integers(-SPECIAL_IDS, SPECIAL_IDS, end)
            body = (np.where(random.random(end) < 0.15, special, common) % self.rows).tolist()
        else:
            body = random.integers(1, 5, end).tolist()
        if start or end <= len(before) + len(after):
            return (before + body)[start:end]
        return before + body[: end - len(before) - len(after)] + after

    def given(self, path: Path, notes: list[str]) -> list[Ids]:
        """The samples of a user's file, each in as many pieces as the model needs."""
        parts, tokenizer = texts(path), self.tokenizer
        if not (tokenizer and tokenizer.exact):
            found = self.folder.file("tokenizer.json") and not self.folder.damaged
            unfit = "the tokenizer.json there does not fit it"
            cause = unfit if found else self.folder.lacking("tokenizer.json")
            raise InputError(
                f"{path}: text needs the model's tokenizer: {cause}, or give ids in a .npz file"
            )
        if tokenizer.phonetic:
            if any(part.isascii() for part in parts):
                advice = "write them in IPA, as `espeak-ng -q --ipa` does"
                raise InputError(f"{path}: the model reads phonemes, and not letters; {advice}")
            symbols = dict.fromkeys("".join(parts))
            if lost := [s for s in symbols if s.strip() and not tokenizer.encode(s, False)]:
                notes.append(f"The voice has no id for {listed(lost)}, in {path}.")
        return [piece for part in parts for piece in self._pieces(part, tokenizer.encode)]

    def _pieces(self, text: str, encode: Encode) -> list[Ids]:
        size = self.spec.axes[-2 if self.spec.kind is InputKind.EMBEDDINGS else -1].size or 0
        limit = min(LONGEST_TEXT, *(self.folder.number(key) or LONGEST_TEXT for key in LIMITS))
        limit = size if size > 1 else limit
        limit -= bool(self.interface.state) * limit // 8  # room for an answer
        before, after = self.frame
        if chat := self._chat:
            if any(marker in text for marker in MARKER.findall(chat.before + chat.after)):
                before, after = [], []  # a chat already
            # Tokens may span the seams, so the turn is tokenized whole where it fits.
            elif len(ids := encode("".join((*chat[:3], text, chat.after)), False)) <= limit:
                return [ids]
        ids, room = encode(text, False), max(limit - len(before) - len(after), 1)
        return [before + ids[start : start + room] + after for start in range(0, len(ids), room)]

    def _decoder_start(self) -> Ids:
        folder = self.folder
        usual = self.interface.profile.starts.get(self.rows)
        if usual and not folder.setting("no_timestamps_token_id"):
            return usual
        start: list[object] = [folder.number("decoder_start_token_id", "bos_token_id") or 0]
        for key, entry in (("lang_to_id", "<|en|>"), ("task_to_id", "transcribe")):
            start.append(ids.get(entry) if isinstance(ids := folder.setting(key), dict) else None)
        start += folder.number("no_timestamps_token_id"), folder.number("forced_bos_token_id")
        return [i for i in start if isinstance(i, int) and 0 <= i < (self.rows or 1 << 31)] or [0]

    @cached_property
    def _chat(self) -> Chat | None:
        if not ((tokenizer := self.tokenizer) and tokenizer.exact):
            return None
        return chat_of(self.folder, lambda marker: len(tokenizer.encode(marker, False)) == 1)

    def _imitation(self) -> Tokenizer | None:
        """From a bare vocabulary, or from the phonemes of the voice's family."""
        folder = self.folder
        if isinstance(stated := folder.setting("phoneme_id_map"), dict):
            ids = {k: v[0] for k, v in stated.items() if isinstance(v, list) and v}
            return _phonetic({k: v for k, v in ids.items() if isinstance(v, int)}, exact=True)
        numbered = re.findall(r"^(.*) (\d{1,9})\r?$", folder.text("*tokens.txt"), re.MULTILINE)
        vocabulary = (
            {k: v for k, v in folder.table("vocab.json").items() if isinstance(v, int)}
            or {token: i for i, token in enumerate(folder.text("vocab.txt").splitlines())}
            or {token or " ": int(i) for token, i in numbered}
            or self.interface.profile.phonemes
        )
        if not vocabulary:
            return None
        return _phonetic(vocabulary) if _is_phonetic(vocabulary.get) else _whole_words(vocabulary)


@lru_cache(maxsize=1)  # the models of a folder share it
def _loaded(content: str) -> Tokenizer:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(content)
    if hasattr(loaded, "compile"):  # from version 1 on; transformers still needs an older one
        loaded.padding = loaded.truncation = None
        loaded = loaded.compile()
    else:
        loaded.no_padding()
        loaded.no_truncation()

    def encode(text: str, special: bool) -> Ids:
        return list(loaded.encode(text, add_special_tokens=special).ids)

    encode("a", True)
    few = loaded.get_vocab_size() < 1000
    return Tokenizer(encode, True, few and _is_phonetic(loaded.token_to_id))


def _is_phonetic(id_of: Callable[[str], int | None]) -> bool:
    return None not in map(id_of, "əˈ") and id_of("the") is None


def _phonetic(ids: Mapping[str, int], exact: bool = False) -> Tokenizer:
    """Piper's voices, which have `^` for the start, put a blank after every phoneme."""
    blank, start = ("_", "^_") if "^" in ids else ("", "$")

    def encode(text: str, special: bool) -> Ids:
        body = "".join(symbol + blank for symbol in text if symbol in ids)
        return [ids[symbol] for symbol in (f"{start}{body}$" if special else body) if symbol in ids]

    return Tokenizer(encode, exact, phonetic=True)


def _whole_words(ids: Mapping[str, int]) -> Tokenizer:
    """Takes the words that are one token, however the vocabulary marks their ends."""
    ends = [("[CLS]", "[SEP]"), ("<s>", "</s>"), ("<|startoftext|>", "<|endoftext|>")]
    frame = next(([ids[a], ids[b]] for a, b in ends if a in ids and b in ids), [])

    def encode(text: str, special: bool) -> Ids:
        tokens = []
        for word in re.findall(r"\w+|\S", text):
            spellings = product(("Ġ", "▁", ""), (word, word.lower(), word.upper()), ("</w>", ""))
            tokens += [ids[token] for token in map("".join, spellings) if token in ids][:1]
        return frame[:1] + tokens + frame[1:] if special else tokens

    return Tokenizer(encode, exact=False)
