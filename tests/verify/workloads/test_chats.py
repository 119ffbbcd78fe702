"""A chat model gets the ids that transformers' `apply_chat_template` gives it."""

import pytest
from support.onnx_models import normal
from support.workloads import first_feeds, saved, text_model

from narrowcast.verify.workloads import chats


def template(turn, answer, start=""):
    loop = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
    return f"{start}{loop}{{% if add_generation_prompt %}}{{{{ '{answer}' }}}}{{% endif %}}"


def unless_given(system):
    given = "{{ '<|im_start|>system\\n' + messages[0].content + '<|im_end|>\\n' }}"
    return f"{{% if messages[0].role == 'system' %}}{given}{{% else %}}{system}{{% endif %}}"


BOS = "{{ bos_token }}"
CHATML = r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'", r"<|im_start|>assistant\n"
HEADER = r"<|start_header_id|>%s<|end_header_id|>\n\n"
LLAMA = f"'{HEADER % "' + m.role + '"}' + m.content + '<|eot_id|>'", HEADER % "assistant"
DATES = r"Cutting Knowledge Date: December 2023\nToday Date: ' + '26 Jul 2024' + '\n\n<|eot_id|>"
TEMPLATES = {
    "ChatML": template(*CHATML),
    "ChatML with a start": template(*CHATML, BOS),
    "ChatML with a prompt": template(
        *CHATML, unless_given("{{ '<|im_start|>system\nYou are Ada. Be brief.<|im_end|>\n' }}")
    ),
    "ChatML without a prompt": template(*CHATML, unless_given("")),
    "Phi-4": template(
        "'<|im_start|>user<|im_sep|>' + m.content + '<|im_end|>'", "<|im_start|>assistant<|im_sep|>"
    ),
    "Llama 3": template(*LLAMA, BOS),
    "Llama 3.1": template(*LLAMA, f"{BOS}{{{{ '{HEADER % 'system'}{DATES}' }}}}"),
    "Gemma": template(
        r"'<start_of_turn>user\n' + m.content + '<end_of_turn>\n'", r"<start_of_turn>model\n", BOS
    ),
    "Granite": template(
        r"'<|start_of_role|>user<|end_of_role|>' + m.content + '<|end_of_text|>\n'",
        "<|start_of_role|>assistant<|end_of_role|>",
    ),
    "Phi-3": template(r"'<|user|>\n' + m.content + '<|end|>\n'", r"<|assistant|>\n"),
    "Phi-4-mini": template("'<|' + m.role + '|>' + m.content + '<|end|>'", "<|assistant|>"),
    "Zephyr": template(r"'<|user|>\n' + m.content + eos_token + '\n'", r"<|assistant|>\n"),
    "Llama 2": template("'[INST] ' + m.content + ' [/INST]'", "", "<s>"),
    "Mistral": template("'[INST]' + m.content + '[/INST]'", "", BOS),
    "unknown": template("'<|Human|>' + m.content", "<|Bot|>", BOS),
}
WORDS = "Why does bread rise?"


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_turns_are_those_of_transformers(tmp_path, name, as_file):
    transformers = pytest.importorskip("transformers")
    from tokenizers import ByteLevelBPETokenizer, processors

    markers = dict.fromkeys(chats.MARKER.findall("<s></s>" + " ".join(TEMPLATES.values())))
    learned = ByteLevelBPETokenizer()
    learned.train_from_iterator(
        [f"user {WORDS}"] * 2, special_tokens=[*markers], show_progress=False
    )
    learned.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=learned._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATES[name],
    )
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_file)
    (tmp_path / "t.txt").write_text(WORDS)
    path = saved(tmp_path, text_model(table=normal(len(tokenizer), 8)))
    wanted = tokenizer.apply_chat_template(
        [{"role": "user", "content": WORDS}], add_generation_prompt=True
    )
    assert first_feeds(path, tmp_path / "t.txt")[0]["input_ids"].tolist() == [wanted["input_ids"]]
