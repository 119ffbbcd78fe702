"""Real architectures at a tiny size, with random weights. For transformers 4 and 5 alike."""

import torch
import transformers

VOCABULARY, FRAMES = 256, 100
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Five times the usual weights, as with those attention is almost uniform and hides faults.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4}

NETWORKS = {
    "bert": ("BertModel", TEXT | SIZES),
    "llama": ("LlamaForCausalLM", TEXT | SIZES | {"num_key_value_heads": 2}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "num_labels": 10},
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        TEXT
        | SIZES
        | {"conv_dim": [32, 32, 32], "conv_kernel": [10, 4, 4], "conv_stride": [5, 4, 4]}
        | {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        TEXT
        | {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        TEXT
        | {"d_model": 64, "init_std": 0.1, "max_source_positions": FRAMES // 2}
        | {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 128}
        | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 128}
        | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
}


def network(name):
    kind, settings = NETWORKS[name]
    architecture = getattr(transformers, kind)
    torch.manual_seed(0)
    return architecture(architecture.config_class(**settings)).eval()
