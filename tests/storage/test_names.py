import pytest

from narrowcast.storage.names import variant_of, without_variant


@pytest.mark.parametrize(
    ("name", "variant", "plain"),
    [
        ("model_q4f16.onnx", "q4f16", "model.onnx"),
        ("decoder_model_merged_quantized.onnx", "quantized", "decoder_model_merged.onnx"),
        ("tiny-encoder.INT8.onnx", "int8", "tiny-encoder.onnx"),
        ("model_qint8_avx512.onnx", "qint8", "model_avx512.onnx"),
        ("model.fp16-1-of-2.safetensors", "fp16", "model-1-of-2.safetensors"),
        ("model.fp8_e4m3fn.safetensors", "fp8_e4m3fn", "model.safetensors"),
        ("cpu-int4-rtn", "int4", "cpu-rtn"),
        ("quantizer.onnx", "", "quantizer.onnx"),
        ("point8_seq2seq.onnx", "", "point8_seq2seq.onnx"),
    ],
)
def test_variants(name, variant, plain):
    assert (variant_of(name), without_variant(name)) == (variant, plain)
