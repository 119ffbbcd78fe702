"""Text as token ids: by the tokenizer beside the model, or by an imitation of one."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import cycle, islice
from typing import Any

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.episodes import Input
from narrowcast.verify.workloads.interface import InputKind, Interface, dims_of, named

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
# A chat template is a program, and is never run. Its markers tell which of these it writes.
TURNS = (
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    "<|user|>\n{}<|end|>\n<|assistant|>\n",
    "<|user|>\n{}\n<|assistant|>\n",
    "[INST] {} [/INST]",
)
MARKER = re.compile(r"<[^<>\s]{2,40}>|\[/?INST\]")
# The ids of those phonemes in two families whose voices often travel as a single file.
_IPA = " ,.?abdefhiklmnpstuwzæðŋɐɒɔəɛɪɹʃʊʌʒˈˌːv"  # noqa: RUF001
_PIPER = (
    "3 8 10 13 14 15 17 18 19 20 21 23 24 25 26 28 31 32 33 35 38 39 41 44 50 52 54 59 61 74 88"
)
_PIPER += " 96 100 102 108 120 121 122 34"
_KOKORO = "16 3 4 6 43 44 46 47 48 50 51 53 54 55 56 58 61 62 63 65 68 72 81 112 70 71 76 83 86 102"
_KOKORO += " 123 131 135 138 147 156 157 158 64"
PIPER = dict(zip(_IPA, map(int, _PIPER.split()), strict=True)) | {"_": 0, "^": 1, "$": 2}
KOKORO, KOKORO_ROWS = dict(zip(_IPA, map(int, _KOKORO.split()), strict=True)) | {"$": 0}, 178

# English, transcribe, no timestamps: by the size of the vocabulary, for an export without settings.
WHISPER_STARTS = {
    51864: [50257, 50362],
    51865: [50258, 50259, 50359, 50363],
    51866: [50258, 50259, 50360, 50364],
}

SPECIAL_IDS = 4  # at each end of a vocabulary
LONGEST_TEXT = 2048  # tokens; longer samples are cut into pieces
LONGEST_TOKEN = 16  # characters, for the imitation


class Tokenizer(Struct, frozen=True):
    encode: Encode
    exact: bool  # gives the ids that the model's users get
    phonetic: bool = False


class Text:
    """The samples for one input of token ids."""

    def __init__(self, interface: Interface, one: Input) -> None:
        self.interface, self.one, self.near = interface, one, interface.near
        self.table_rows = graph_hints.table_rows(one.value)
        self.rows = self.table_rows or self.near.number("vocab_size") or 0
        self.continues = one is interface.driver and (
            interface.has_encoder or named("decoder", one.name)
        )

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if there is none, or if it is another model's."""
        if not (self.table_rows is None or self.rows > 30 or named("ids|tok", self.one.name)):
            return None
        found = self._stored_tokenizer() or self._imitation()
        ids = found.encode(PHONEMES[0] if found.phonetic else WRITTEN[0], True) if found else []
        return found if ids and max(ids) < (self.table_rows or 1 << 31) else None

    @cached_property
    def outliers(self) -> Ids:
        if self.tokenizer and self.tokenizer.phonetic:
            return []
        return [token for token in graph_hints.outlier_tokens(self.one.value) if token < self.rows]

    @cached_property
    def frame(self) -> tuple[Ids, Ids]:
        """The special tokens that come before a text, and those after it."""
        if self.continues:
            return self._decoder_start(), []
        if not (tokenizer := self.tokenizer):
            return [], []
        bare, whole = tokenizer.encode("a", False), tokenizer.encode("a", True)
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        at = at if bare else (len(whole) + 1) // 2
        before, after = whole[:at], whole[at + len(bare) :]
        if tokenizer.exact and (turn := self._turn):
            head, tail = (tokenizer.encode(part, False) for part in turn.split("{}", 1))
            return before + head, tail
        return before, after

    @cached_property
    def padding(self) -> int:
        return self.near.number("pad_token_id", most=self.rows - 1) or 0

    def sample(self, number: int, count: int, random: np.random.Generator) -> Ids:
        """`count` ids, special tokens included."""
        before, after = self.frame
        if tokenizer := self.tokenizer:
            texts = PHONEMES if tokenizer.phonetic else SPOKEN if self.continues else WRITTEN
            body = list(islice(cycle(tokenizer.encode(texts[number % 2], False) or [0]), count))
        elif self.rows:
            # Real tokens are far from uniform: low ids are common, and special ones at the ends.
            common = np.exp(random.uniform(0, np.log(self.rows + 1), count)).astype(int) - 1
            special = random.integers(-SPECIAL_IDS, SPECIAL_IDS, count)
            body = (np.where(random.random(count) < 0.15, special, common) % self.rows).tolist()
        else:
            body = random.integers(1, 5, count).tolist()
        if count <= len(before) + len(after):
            return (before + body)[:count]
        return before + body[: count - len(before) - len(after)] + after

    def given(self, text: str, origin: object) -> list[Ids]:
        """A user's text, in as many pieces as the model needs."""
        tokenizer = self.tokenizer
        if not (tokenizer and tokenizer.exact):
            found = self.near.file("tokenizer.json") and not self.near.damaged
            cause = (
                "the tokenizer.json there does not fit it"
                if found
                else self.near.lacking("tokenizer.json")
            )
            raise InputError(
                f"{origin}: text needs the model's tokenizer: {cause}, or give ids in a .npz file"
            )
        if tokenizer.phonetic and text.isascii():
            advice = "write them in IPA, as `espeak-ng -q --ipa` does"
            raise InputError(f"{origin}: the model reads phonemes, and not letters; {advice}")
        before, after = self.frame
        if any(marker in text for marker in MARKER.findall(self._turn)):
            before, after = [], []  # a chat already
        ids, size = tokenizer.encode(text, False), dims_of(self.one)[-1]
        limits = ("model_max_length", "max_position_embeddings", "n_positions")
        limit = min(self.near.number(key) or LONGEST_TEXT for key in limits)
        limit = size if isinstance(size, int) and size > 1 else min(limit, LONGEST_TEXT)
        room = max(limit - len(before) - len(after) - bool(self.interface.state) * limit // 8, 1)
        return [before + ids[start : start + room] + after for start in range(0, len(ids), room)]

    def _decoder_start(self) -> Ids:
        near = self.near
        start: list[object] = [near.number("decoder_start_token_id", "bos_token_id") or 0]
        for key, entry in (("lang_to_id", "<|en|>"), ("task_to_id", "transcribe")):
            start.append(table.get(entry) if isinstance(table := near.setting(key), dict) else None)
        start += near.number("no_timestamps_token_id"), near.number("forced_bos_token_id")
        if self.rows in WHISPER_STARTS and not near.setting("no_timestamps_token_id"):
            return WHISPER_STARTS[self.rows]
        return [i for i in start if isinstance(i, int) and 0 <= i < (self.rows or 1 << 31)] or [0]

    @cached_property
    def _turn(self) -> str:
        """A user's turn in a chat, with `{}` for the words. Empty if the model does not chat."""
        template = self.near.text("chat_template.jinja") or str(
            self.near.setting("chat_template") or ""
        )
        for turn in TURNS:
            if all(marker in template for marker in MARKER.findall(turn)):
                return turn
        assert self.tokenizer
        encode, found = self.tokenizer.encode, dict.fromkeys(MARKER.findall(template))
        markers = [marker for marker in islice(found, 64) if len(encode(marker, False)) == 1]
        first = next((m for m in markers if named("user|human", m)), "".join(markers[:1]))
        last = next((m for m in markers if named("assistant|bot", m)), "".join(markers[-1:]))
        return first + "{}" + last if markers else ""

    def _stored_tokenizer(self) -> Tokenizer | None:
        if not (content := self.near.text("tokenizer.json")):
            return None
        try:
            return _loaded(content)
        except Exception:  # the library raises no narrower kind
            self.near.damaged += filter(None, [self.near.file("tokenizer.json")])
            return None

    def _imitation(self) -> Tokenizer | None:
        """From a bare vocabulary, or from the inputs that a family of voices has."""
        near, settings = self.near, {one.name for one in self.interface.of(InputKind.SETTING)}
        if isinstance(stated := near.setting("phoneme_id_map"), dict):
            ids = {k: v[0] for k, v in stated.items() if isinstance(v, list) and v}
            return _phonetic({k: v for k, v in ids.items() if isinstance(v, int)}, exact=True)
        vocabulary = {k: v for k, v in near.table("vocab.json").items() if isinstance(v, int)}
        vocabulary = vocabulary or {t: i for i, t in enumerate(near.text("vocab.txt").splitlines())}
        listed = re.findall(r"^(.*) (\d{1,9})\r?$", near.text("*tokens.txt"), re.MULTILINE)
        vocabulary = vocabulary or {token or " ": int(i) for token, i in listed}
        if vocabulary:
            return _phonetic(vocabulary) if _is_phonetic(vocabulary.get) else _greedy(vocabulary)
        if "scales" in settings:
            return _phonetic(PIPER)
        return _phonetic(KOKORO) if "speed" in settings and self.rows == KOKORO_ROWS else None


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
    return Tokenizer(
        encode, True, _is_phonetic(loaded.token_to_id) and loaded.get_vocab_size() < 1000
    )


def _is_phonetic(id_of: Callable[[str], int | None]) -> bool:
    return None not in map(id_of, "əˈ") and id_of("the") is None


def _phonetic(ids: Mapping[str, int], exact: bool = False) -> Tokenizer:
    """Piper's voices, which have `^` for the start, put a blank after every phoneme."""
    blank, start = ("_", "^_") if "^" in ids else ("", "$")

    def encode(text: str, special: bool) -> Ids:
        body = "".join(symbol + blank for symbol in text if symbol in ids)
        return [ids[symbol] for symbol in (f"{start}{body}$" if special else body) if symbol in ids]

    return Tokenizer(encode, exact, phonetic=True)


def _greedy(ids: Mapping[str, int]) -> Tokenizer:
    """Takes the longest token that fits, however the vocabulary marks the ends of words."""
    ends = [("[CLS]", "[SEP]"), ("<s>", "</s>"), ("<|startoftext|>", "<|endoftext|>"), ("", "")]
    start, end = next(pair for pair in ends if not pair[0] or ids.keys() >= set(pair))

    def encode(text: str, special: bool) -> Ids:
        tokens = []
        for word in re.findall(r"\w+|\S", text):
            marks = ["Ġ", "▁", ""]
            while word:
                pieces = ((n, word[:n]) for n in range(min(len(word), LONGEST_TOKEN), 0, -1))
                spellings = (
                    (n, mark + cased + ending)
                    for n, piece in pieces
                    for mark in marks
                    for cased in (piece, piece.lower(), piece.upper())
                    for ending in ("</w>" * (n == len(word)), "")
                )
                taken, token = next((s for s in spellings if s[1] in ids), (1, ""))
                tokens.append(token)
                word, marks = word[taken:], ["##", ""]
        return [
            ids[token]
            for token in ([start, *tokens, end] if special else tokens)
            if token and token in ids
        ]

    return Tokenizer(encode, exact=False)
