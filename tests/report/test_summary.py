from pathlib import Path

from msgspec.structs import replace

from narrowcast.reasons import Reason, Why
from narrowcast.report import summary
from narrowcast.results import (
    Decision,
    Difference,
    ProviderRun,
    Report,
    Rewrite,
    TradeOff,
    Verification,
)


def wide(kind, name, why, **more):
    return Decision(kind, name, "float32", "float32", Reason(why, "float16"), **more)


def transformer(layers=30):
    decisions = [Decision("tensor", "embedding", "float32", "float16", elements=1 << 26)]
    decisions += [Decision("node", "head", "float32", "float16", heavy=True, traffic=layers * 700)]
    outputs = [Difference("logits", 2e-6, 0.005, 0.9996, measure="next-token divergence")]
    for n in range(layers):
        layer = f"/model/layers.{n}"
        decisions += [
            wide("output", f"present.{n}.key", Why.INTERFACE),
            wide("tensor", f"{layer}/attn/Constant_63_output_0", Why.MASK, elements=1),
            wide("node", f"{layer}/norm/Pow", Why.SQUARE, op="Pow", traffic=300),
            wide("tensor", f"layers.{n}.fc2.weight", Why.OVERFLOW, elements=1 << 16),
            *(wide("node", f"Add_{n}{why.name}", why, op="Add") for why in list(Why)[-12:]),
        ]
        outputs.append(Difference(f"present.{n}.key", n / 1e4))
    check = Verification("passed", "", "made-up", 3, 0.01, outputs, device="cuda", steps=48)
    return Report("onnx", Path("m.onnx"), Path("out.onnx"), 2048, 1024, decisions, check)


def test_a_large_model_fits_one_screen_with_the_costliest_reason_first():
    lines = summary.conversion(transformer()).splitlines()
    assert lines[0] == "Verified for cuda: converted to float16"
    assert len(lines) <= summary.HEIGHT and max(map(len, lines)) <= summary.WIDTH
    start = lines.index("Still float32, the costliest first:")
    assert lines[start - 2 : start] == [
        "  present.*.key (worst of 30): error 0.0029 (relative L2)",
        "  logits: error 2e-06 (next-token divergence); same top choice in 99.9%",
    ]
    assert lines[start + 1].endswith("(30% of traffic): model/layers.*/norm")
    assert lines[start + 2].endswith("(7.5 MiB): layers.*.fc2.weight")
    assert lines[start + 3].endswith(": model/layers.*/attn")


def test_many_places_are_given_by_their_modules():
    names = [f"{top}.{a}.{b}.weight" for top in ("text", "pitch") for a in "abcdefg" for b in "xy"]
    kept = [wide("tensor", name, Why.LENGTH, elements=len(name) << 20) for name in names]
    lines = summary.conversion(replace(transformer(), decisions=kept), "hf://org/m").splitlines()
    assert lines[1] == "hf://org/m -> out.onnx"
    assert lines[-1].endswith(": pitch, text")


def test_a_miss_by_the_centered_error_shows_the_figure_that_missed():
    check = Verification("failed", "", "given", 1, 0.01, [Difference("y", 0.002, 0.06)])
    report = replace(transformer(), verification=check, destination=None, refusal="it misses")
    lines = summary.conversion(report).splitlines()
    assert lines[0] == "Failed verification: nothing was written"
    assert "  y: error 0.02 (error in the differences within each row)" in lines


def test_half_the_size_with_little_computed_in_16_bits_is_said_unless_it_was_asked_for():
    for why, start in (
        (Why.TOLERANCE, "Verified for cuda, but only 25%"),
        (Why.WEIGHTS_ONLY, "Verified for cuda:"),
    ):
        report = transformer()
        report.decisions += [wide("node", name, why, heavy=True) for name in "abc"]
        assert summary.conversion(report).startswith(start)


def test_the_verdict_names_a_real_provider():
    report = transformer()
    report.verification = replace(report.verification, provider=ProviderRun("WebGPU", []))
    assert summary.conversion(report).startswith("Verified for cuda and on WebGPU: converted")


def test_what_the_figures_do_not_show_is_said():
    check = Verification(
        "passed",
        narrow_sum_error=0.06,
        trade_off=TradeOff(0.51, 0.05),
        provider=ProviderRun("WebGPU", ["lstm0", "lstm1"], 0.04, 0.025),
    )
    report = Report("onnx", None, None, 9, 9, [], check, traffic_before=1000, traffic_after=520)
    report.rewrites = [Rewrite("mask", "a"), Rewrite("mask", "b")]
    text = " ".join(summary.conversion(report).split())
    for phrase in (
        "traffic: 1000 B -> 520 B (52%)",
        "expect an error of 0.06; --device webgpu",
        "--tolerance 0.05 would give 51% of the size",
        "took 40 ms before, and takes 25 ms now",
        "2 nodes fell back from WebGPU to the CPU: lstm*",
        "mask (2)",
    ):
        assert phrase in text


def test_a_checkpoint_gives_its_errors_and_says_that_it_was_not_run():
    decisions = [
        Decision("tensor", f"w{n}", "float32", "float16", error=n / 1e4) for n in (9, 1, 2)
    ]
    text = summary.conversion(Report("safetensors", None, None, 2, 1, decisions))
    assert "typically 0.0002, at worst 0.0009 in w9" in text and "was not run" in text


def test_a_large_folder_fits_one_screen():
    parts = [transformer(2) for _ in range(40)]
    for n, part in enumerate(parts):
        part.part, part.copied = f"onnx/model{n}.onnx", "quantized already" * (n % 2)
        part.notes = [f"Casts are {n}% of the traffic."]
    whole = Report("folder", Path("m"), Path("out"), 2, 1, [], parts[0].verification, parts=parts)
    lines = summary.conversion(whole).splitlines()
    assert lines[-1] == "onnx/model0.onnx (and 39 more): Casts are 0% of the traffic."
    assert len(lines) <= summary.HEIGHT and max(map(len, lines)) <= summary.WIDTH
