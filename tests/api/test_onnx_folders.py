"""Folders of ONNX models, laid out as their exporters do."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file
from support.onnx_models import HALF, SINGLE, dense, error, interface, normal, run, stored
from support.tensor_files import tree

import narrowcast
from narrowcast import InputError, ResultError, UsageError

X = {"x": normal(2, 32)}


def plain(width=256, source="x", result="y"):
    weights = {"A": normal(32, width, scale=0.2), "B": normal(width, 32, scale=0.1, seed=2)}
    body = f"h = MatMul({source}, A) {result} = MatMul(h, B)"
    return dense(body, f"float[N,32] {result}", f"float[N,32] {source}", **weights)


def eight_bit():
    body = "w = DequantizeLinear(q, s) h = MatMul(x, w) y = MatMul(h, W)"
    return dense(body, q=np.ones((32, 32), np.int8), s=0.1)


def four_bit(source="x"):
    body = f"y = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=16>({source}, q, scales)"
    codes = np.random.default_rng(0).integers(0, 256, (32, 2, 8), np.uint8)
    arrays = {"q": codes, "scales": np.full(64, 0.03, np.float32)}
    return dense(body, inputs=f"float[N,32] {source}", domains=["com.microsoft"], **arrays)


def unrunnable():
    return dense("h = MatMul(x, W) y = mine.Odd(h)", domains=["mine"])


def decoder(with_past):
    inputs = "float[1,2,S,32] x" + ", float[1,2,P,32] past_key_values.0.key" * with_past
    cache = "Concat<axis=2>(past_key_values.0.key, k)" if with_past else "Relu(k)"
    body = f"k = MatMul(x, W) present.0.key = {cache} y = MatMul(present.0.key, W)"
    outputs = "float[1,2,T,32] y, float[1,2,T,32] present.0.key"
    model = dense(*(text.replace(".0.", "_0_") for text in (body, outputs, inputs)))
    for value in (*model.graph.input, *model.graph.output):
        value.name = value.name.replace("_0_", ".0.")
    for names in (n for node in model.graph.node for n in (node.input, node.output)):
        names[:] = [name.replace("_0_", ".0.") for name in names]
    return model


@pytest.fixture
def make(tmp_path):
    def make(contents, **external):
        for name, content in contents.items():
            (path := tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            else:
                location = external.get(path.parent.name if path.stem == "model" else path.stem)
                onnx.save(content, path, save_as_external_data=bool(location), location=location)
        return tmp_path / "m"

    return make


def copied(report):
    return {part.part: part.copied for part in report.parts if part.copied}


def test_the_result_has_the_same_files_and_they_load(make):
    models = {"unet/model.onnx": plain(), "onnx/model.onnx": plain(), "odd ü'[1].ONNX": plain()}
    others = {"config.json": "{}", "tokenizer/vocab.txt": "a"}
    folder = make(models | others, unet="weights.pb", onnx="model.onnx_data")
    np.save(folder / "voice.npy", normal(9))
    before = tree(folder)
    report = narrowcast.convert(folder)
    after = tree(report.destination)
    assert tree(folder) == before and after.keys() == before.keys()
    assert report.verified and [part.part for part in report.parts] == sorted(models)
    assert all(after[name] == before[name] for name in (*others, "voice.npy"))
    assert len(after["unet/weights.pb"]) == len(before["unet/weights.pb"]) // 2
    for name in models:
        assert 0 < error(run(report.destination / name, X), run(folder / name, X)) < 2e-3


def test_each_tensor_stays_in_its_own_data_file(make):
    model = plain()
    for tensor, location in zip(model.graph.initializer, ("m_data", "m_data_1"), strict=True):
        onnx.external_data_helper.set_external_data(tensor, location)
    out = narrowcast.convert(make({"m.onnx": model})).destination
    assert [(out / name).stat().st_size for name in ("m_data", "m_data_1")] == [32 * 256 * 2] * 2


def test_a_data_file_that_two_models_read(make):
    folder = make({"a.onnx": plain()}, a="shared")
    (folder / "b.onnx").write_bytes((folder / "a.onnx").read_bytes())
    out = narrowcast.convert(folder, keep="b.onnx").destination
    assert error(run(out / "b.onnx", X), run(folder / "a.onnx", X)) == 0
    assert 0 < error(run(out / "a.onnx", X), run(folder / "a.onnx", X)) < 2e-3


def test_variants_are_copied(make):
    variants = {
        "model_fp16.onnx": narrowcast.convert(plain(), verify=False).model,
        "model.int8.onnx": eight_bit(),
        "model_q4.onnx": four_bit("other"),
        "small.onnx": four_bit(),
        "model_bnb4.onnx": "version https://git-lfs.github.com/spec/v1\n",
    }
    folder = make({"model.onnx": plain(), **variants})
    report = narrowcast.convert(folder, to="bfloat16", verify=False)
    assert copied(report).keys() == variants.keys()
    assert all(tree(report.destination)[name] == tree(folder)[name] for name in variants)


def test_a_converted_folder_converts_again(make):
    once = narrowcast.convert(make({"model.onnx": plain()})).destination
    assert tree(narrowcast.convert(once).destination).keys() == {"model.onnx"}


def test_beside_a_checkpoint_a_model_may_be_unfetched_and_beside_a_model_a_checkpoint_unfit(make):
    folder = make({"onnx/model.onnx": "version https://git-lfs.github.com/spec/v1\n"})
    save_file({"w": normal(8, 8)}, folder / "model.safetensors")
    assert list(copied(narrowcast.convert(folder))) == ["onnx/model.onnx"]
    make({"onnx/model.onnx": plain()})
    save_file(dict.fromkeys("wv", normal(8, 8, scale=1e9)), folder / "model.safetensors")
    report = narrowcast.convert(folder, overwrite=True)
    assert list(copied(report)) == ["checkpoint"]
    assert tree(report.destination)["model.safetensors"] == tree(folder)["model.safetensors"]


def test_a_checkpoint_beside_the_models_converts_too(make):
    folder = make({"onnx/model.onnx": plain(), "config.json": "{}"}, onnx="model.onnx_data")
    save_file({"w": normal(8, 8), "v": normal(8, 8)}, folder / "model.safetensors")
    report = narrowcast.convert(folder, keep="v")
    assert [part.part for part in report.parts] == ["checkpoint", "onnx/model.onnx"]
    weights = load_file(report.destination / "model.safetensors")
    assert (weights["w"].dtype, weights["v"].dtype) == (np.float16, np.float32)
    assert stored(onnx.load(report.destination / "onnx/model.onnx"))["A"] == HALF
    assert report.verified and narrowcast.compare(folder, report.destination).passed
    names = {tensor.name for tensor in narrowcast.inspect(folder).tensors}
    assert names == {"w", "v", "onnx/model.onnx/A", "onnx/model.onnx/B"}


def test_a_name_or_a_sample_need_suit_only_one_model(make):
    folder = make({"a.onnx": plain(), "b.onnx": plain(source="u", result="v")})
    options = {"keep": "a.onnx/B", "tolerance": {"v": 0.5}, "inputs": X}
    report = narrowcast.convert(folder, **options)
    assert [part.verification.inputs for part in report.parts] == ["given", "made-up"]
    types = [stored(onnx.load(part.destination))["B"] for part in report.parts]
    assert types == [SINGLE, HALF]
    for option, wrong in (("keep", "z"), ("tolerance", {"z": 1}), ("inputs", {"z": normal(1)})):
        with pytest.raises(InputError):
            narrowcast.convert(folder, folder.with_name("out"), **{option: wrong})
    assert not folder.with_name("out").exists()


def test_a_plan_replays_to_the_same_bytes(make, tmp_path):
    folder = make({"a.onnx": plain(), "b.onnx": plain(64), "c.onnx": plain()})
    first = narrowcast.convert(folder, keep=["b.onnx/A", "c.onnx"], report=tmp_path / "r.json")
    again = narrowcast.convert(folder, tmp_path / "again", plan=tmp_path / "r.json", verify=False)
    assert tree(again.destination) == tree(first.destination)
    (folder / "c.onnx").unlink()
    with pytest.raises(InputError, match="other models"):
        narrowcast.convert(folder, tmp_path / "other", plan=tmp_path / "r.json")


def test_compare_finds_the_model_that_differs(make):
    folder = make({"a.onnx": plain(), "b.onnx": plain(), "c.onnx": plain()})
    out = narrowcast.convert(folder, verify=False).destination
    assert narrowcast.compare(folder, out).passed
    onnx.save(plain(64), out / "b.onnx")
    (out / "c.onnx").unlink()
    result = narrowcast.compare(folder, out)
    assert not result.passed
    assert {d.name for d in result.differences if d.error > 0.01} == {"b.onnx/y", "c.onnx"}


def test_bad_folders_leave_nothing(make, tmp_path):
    folder = make({"a.onnx": plain(), "b.onnx": "not a model"})
    with pytest.raises(InputError, match=r"b\.onnx"):
        narrowcast.convert(folder)
    (folder / "b.onnx").unlink()
    with pytest.raises(UsageError, match="to a folder"):
        narrowcast.convert(folder, tmp_path / "out.onnx")
    (folder / "link").symlink_to(tmp_path)
    with pytest.raises(InputError, match="outside"):
        narrowcast.convert(folder)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_snapshot_of_links_becomes_files(make, tmp_path):
    folder = make({"model.onnx": plain(), "config.json": "{}"}, m="model.onnx.data")
    (snapshot := tmp_path / "models--a--b/snapshots/1").mkdir(parents=True)
    blobs = folder.rename(tmp_path / "models--a--b/blobs")
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(path)
    report = narrowcast.convert(snapshot, tmp_path / "out")
    assert report.verified and not any(p.is_symlink() for p in report.destination.iterdir())
    assert tree(report.destination).keys() == tree(blobs).keys()


def test_a_small_model_that_fails_is_copied_and_a_large_one_stops_all(make, tmp_path):
    folder = make({"a.onnx": plain(), "b.onnx": unrunnable()})
    report = narrowcast.convert(folder)
    assert report.verified and list(copied(report)) == ["b.onnx"]
    make({"a.onnx": plain(16)})
    with pytest.raises(ResultError, match=r"--keep b\.onnx") as refusal:
        narrowcast.convert(folder, tmp_path / "out", report=tmp_path / "r.html")
    assert not refusal.value.report.verified and not (tmp_path / "out").exists()
    assert "nothing was written" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize(
    "others", [{}, {"encoder.onnx": plain(source="u")}], ids=["alone", "stage"]
)
def test_a_four_bit_model_that_is_no_variant_gets_float16_scales(make, others):
    report = narrowcast.convert(make({"model.onnx": four_bit(), **others}))
    assert (
        report.verified and stored(onnx.load(report.destination / "model.onnx"))["scales"] == HALF
    )


@pytest.mark.parametrize(
    "stated", [{}, {"kv_cache_dtype": "float32"}, {"kv_cache_dtype": {"fp16": "float16"}}]
)
def test_the_state_changes_type_in_every_model_and_in_the_config(make, stated):
    models = {
        "onnx/decoder_model.onnx": decoder(False),
        "onnx/decoder_with_past_model.onnx": decoder(True),
    }
    config = {"n": 1, "transformers.js_config": stated}
    out = narrowcast.convert(
        make(models | {"config.json": json.dumps(config)}), io="state"
    ).destination
    types = [interface(onnx.load(out / name)) for name in models]
    assert types == [[SINGLE, SINGLE, HALF], [SINGLE, HALF, SINGLE, HALF]]
    now = json.loads((out / "config.json").read_text())["transformers.js_config"]["kv_cache_dtype"]
    before = stated.get("kv_cache_dtype", {})
    assert now.pop("fp32") == "float16"
    assert set(now.values()) == {"float32"} if before == "float32" else now == before


def test_models_that_would_no_longer_fit_together_are_refused(make):
    folder = make({"a.onnx": plain(result="v"), "b.onnx": plain(source="v")})
    with pytest.raises(InputError, match="leave out --io"):
        narrowcast.convert(folder, io="convert", keep="b.onnx")


def js_settings(folder):
    return json.loads((folder / "config.json").read_text())["transformers.js_config"]


@pytest.mark.parametrize("variant", [False, True])
def test_the_name_that_transformers_js_opens_holds_the_result(make, variant):
    settings = {"kv_cache_dtype": {"fp16": "float16"}, "use_external_data_format": {"model": 2}}
    config = json.dumps({"model_type": "x", "transformers.js_config": settings})
    stale = narrowcast.convert(plain(), verify=False).model
    folder = make(
        {"onnx/model.onnx": decoder(True), "onnx/model_fp16.onnx": stale, "config.json": config},
        onnx="model.onnx_data",
        model_fp16="old_data",
    )
    report = narrowcast.convert(folder, variant=variant)
    out = report.destination
    names = {f"model{label}.onnx{data}" for label in ("", "_fp16") for data in ("", "_data")}
    assert report.verified and not copied(report) and tree(out / "onnx").keys() == names
    assert stored(onnx.load(out / "onnx/model_fp16.onnx")) == {"W": HALF}
    assert stored(onnx.load(out / "onnx/model.onnx")) == {"W": SINGLE if variant else HALF}
    assert js_settings(out) == {
        "kv_cache_dtype": {"fp16": "float32"},
        "use_external_data_format": {"model": 2, "model_fp16.onnx": 1},
    }
    assert 'In transformers.js, load the result with {dtype: "fp16"}.' in report.notes


@pytest.mark.parametrize("keep", [None, "model_fp16.onnx"])
def test_a_plan_replaces_an_earlier_variant_as_its_job_did(make, tmp_path, keep):
    stale = narrowcast.convert(plain(64), verify=False).model
    folder = make({"model.onnx": plain(), "model_fp16.onnx": stale})
    first = tree(narrowcast.convert(folder, keep=keep, report=tmp_path / "r.json").destination)
    assert first["model_fp16.onnx"] == (tree(folder)[keep] if keep else first["model.onnx"])
    again = narrowcast.convert(folder, tmp_path / "again", plan=tmp_path / "r.json", verify=False)
    assert tree(again.destination) == first


def test_the_summary_says_how_to_load_each_model(make, tmp_path):
    models = {"encoder_model.onnx": plain(), "decoder_model_merged.onnx": decoder(True)}
    folder = make(models | {"config.json": '{"model_type": "x"}'})
    assert '{dtype: "fp32", subfolder: ""}' in narrowcast.convert(folder).notes[-1]
    options = {"variant": True, "io": "state", "keep": "encoder_model.onnx"}
    report = narrowcast.convert(folder, tmp_path / "out", **options)
    assert '{"decoder_model_merged": "fp16", "encoder_model": "fp32"}' in report.notes[-1]
    assert js_settings(report.destination) == {"kv_cache_dtype": {"fp16": "float16"}}
    assert report.parts[0].destination.name == "decoder_model_merged_fp16.onnx"


@pytest.mark.parametrize(
    ("contents", "added"),
    [
        ({"encoder.onnx": plain(), "tokens.txt": "a 0"}, {"encoder.fp16.onnx"}),
        ({"amy.onnx": plain(), "amy.onnx.json": "{}"}, {"amy_fp16.onnx", "amy_fp16.onnx.json"}),
        ({"model_q4.onnx": four_bit()}, {"model_q4f16.onnx"}),
    ],
)
def test_a_variant_is_named_as_its_ecosystem_does_and_compared(make, contents, added):
    folder = make(contents)
    out = narrowcast.convert(folder, variant=True).destination
    assert tree(out).keys() - tree(folder).keys() == added
    [difference] = narrowcast.compare(folder, out).differences
    assert 0 < difference.error < 0.01


def test_two_results_cannot_share_a_name(make):
    with pytest.raises(UsageError, match=r"a_fp16\.onnx"):
        narrowcast.convert(make({"a.onnx": plain(), "a_fp32.onnx": plain()}), variant=True)
