"""How a chat model's loader wraps a user's words.

A chat template is a program, and is never run. Its text shows which of these formats it writes.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from narrowcast.verify.workloads.folder import ModelFolder


class Format(NamedTuple):
    """`{}` stands for the words, and `{eos}` for the token that ends a text."""

    signs: tuple[str, ...]  # which the template holds
    turn: str  # of the user, up to where the answer starts
    system: str = ""  # the turn in which a template may give a prompt of its own
    preamble: str = ""  # what it always starts with


_LLAMA = "<|start_header_id|>%s<|end_header_id|>\n\n"
_LLAMA_TURN = f"{_LLAMA % 'user'}{{}}<|eot_id|>{_LLAMA % 'assistant'}"
_DATES = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
_GRANITE = "<|start_of_role|>%s<|end_of_role|>"
# The first that fits decides.
FORMATS = {
    "Phi-4": Format(
        ("<|im_sep|>",), "<|im_start|>user<|im_sep|>{}<|im_end|><|im_start|>assistant<|im_sep|>"
    ),
    "ChatML": Format(
        ("<|im_start|>", "<|im_end|>"),
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\n{}<|im_end|>\n",
    ),
    "Llama 3.1": Format(
        ("<|eot_id|>", "Cutting Knowledge Date"),
        _LLAMA_TURN,
        preamble=f"{_LLAMA % 'system'}{_DATES}<|eot_id|>",
    ),
    "Llama 3": Format(("<|eot_id|>",), _LLAMA_TURN, _LLAMA % "system" + "{}<|eot_id|>"),
    "Gemma": Format(
        ("<start_of_turn>",), "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n"
    ),
    "Granite": Format(
        ("<|start_of_role|>",), f"{_GRANITE % 'user'}{{}}<|end_of_text|>\n{_GRANITE % 'assistant'}"
    ),
    "Phi-3": Format(("<|end|>", "<|assistant|>\n"), "<|user|>\n{}<|end|>\n<|assistant|>\n"),
    "Phi-4-mini": Format(("<|end|>", "<|assistant|>"), "<|user|>{}<|end|><|assistant|>"),
    "Zephyr": Format(("<|user|>\n", "<|assistant|>"), "<|user|>\n{}{eos}\n<|assistant|>\n"),
    "Llama 2": Format(("[INST] ",), "[INST] {} [/INST]"),
    "Mistral": Format(("[INST]",), "[INST]{}[/INST]"),
}
MARKER = re.compile(r"<[^<>\s]{2,40}>|\[/?INST\]")
MOST_MARKERS = 64
# Words within one string of a template, and not the code between two strings.
LITERAL = r"((?:[^{}<'\"]|(?<=\w)'(?=\w)){1,2000}?)"


class Chat(NamedTuple):
    """The text round a user's words."""

    start: str
    system: str  # the turn that the template adds if the user gives none
    before: str
    after: str


def chat_of(folder: ModelFolder, is_token: Callable[[str], bool]) -> Chat | None:
    """None if the model does not chat."""
    template = _template(folder)
    bos, eos = (_token(folder.setting(key)) for key in ("bos_token", "eos_token"))
    known = (form for form in FORMATS.values() if all(sign in template for sign in form.signs))
    if not (form := next(known, None) or _from_markers(template, is_token)):
        return None
    # Some tokenizers start with a token that the turns have too.
    starts = "bos_token" in template or (bos in template and bos not in form.turn + eos)
    pattern = LITERAL.join(map(re.escape, form.system.split("{}")))
    prompt = re.search(pattern, template) if form.system else None
    before, after = form.turn.replace("{eos}", eos).split("{}", 1)
    return Chat(bos * starts, prompt[0] if prompt else form.preamble, before, after)


def _template(folder: ModelFolder) -> str:
    stated = folder.table("chat_template.json").get("chat_template")
    stated = folder.text("chat_template.jinja") or stated or folder.setting("chat_template")
    if isinstance(stated, list):  # several, by name
        named = (entry for entry in stated if isinstance(entry, dict))
        stated = next((e.get("template") for e in named if e.get("name") == "default"), "")
    return str(stated or "").replace("\r\n", "\n").replace("\\n", "\n")


def _token(stated: object) -> str:
    return str((stated.get("content") if isinstance(stated, dict) else stated) or "")


def _from_markers(template: str, is_token: Callable[[str], bool]) -> Format | None:
    """For any other template, its own special tokens go round the words."""
    found = list(dict.fromkeys(MARKER.findall(template)))[:MOST_MARKERS]
    if not (markers := list(filter(is_token, found))):
        return None
    first = next((m for m in markers if re.search("user|human", m, re.I)), markers[0])
    last = next((m for m in markers if re.search("assistant|bot", m, re.I)), markers[-1])
    return Format((), first.replace("{}", "") + "{}" + last)
