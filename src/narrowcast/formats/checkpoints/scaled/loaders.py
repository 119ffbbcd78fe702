"""What the loaders of a scaled checkpoint need, with the source of each fact."""

from narrowcast.formats.checkpoints.config import Config

# vLLM and SGLang join these layers of one module into a matrix, in this order, so they need one
# encoding. From `packed_modules_mapping` and `stacked_params_mapping` in their models.
FUSED = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("wq_a", "wkv_a_with_mqa", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

# They refuse blocks of several rows that would straddle two fused layers. Such layers get the
# second encoding. From `validate_fp8_block_shape`, in both.
IF_BLOCKS_STRADDLE = {"fp8-block": "fp8-channel"}

# vLLM builds these without a quantization method, and rejects their scales. From its BERT and
# DeepSeek-V3.2.
BUILT_PLAIN = ("pooler.dense", "indexer.weights_proj")

# Linear layers of transformers that a file may lack, as they are tied to the embedding, or that it
# has under another name, as Phi-MoE's router. They must be in `ignore` even so.
UNSEEN_LAYERS = (
    *("lm_head", "lm_head.decoder", "predictions.decoder", "generator_lm_head", "router"),
    *("vocab_projector", "proj_out", "output_projection", "embed_out", "lm_loss", "ctc_head"),
    *("pred_layer.proj", "lm_head.out_proj", "unembedding_projection", "class_embed"),
)

# The model types whose stacked experts transformers also loads as layers, and whether a stack holds
# their transposes. Llama 4 loads them only as layers once quantized, and only stacked otherwise.
STACKS_ARE_TRANSPOSED = {"llama4": True, "qwen3_5_moe": False}

# transformers 5.27 stacks other models' experts as it loads them, and gets these formats wrong.
WRONG_FOR_EXPERTS = ("fp8-block", "mxfp8", "nvfp4")

# These libraries read no compressed-tensors. Each is known by a key of its config.json.
OTHER_LIBRARIES = {"_class_name": "diffusers", "in_features": "sentence-transformers"}
# Nor does PEFT, which would take codes for weights. It is known by its tensors' names.
ADAPTER_MARKS = ("base_model.model.", ".lora_")


def transposes_stacks(config: Config) -> bool | None:
    """None for a model whose stacked experts cannot be written as layers."""
    kind = str(config.get("model_type"))
    return next((is_so for k, is_so in STACKS_ARE_TRANSPOSED.items() if kind.startswith(k)), None)
