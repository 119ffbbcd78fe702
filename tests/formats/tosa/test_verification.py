import shutil

import numpy as np
import pytest
from support.tosa_graphs import Builder, attention, convnet, error, run

import narrowcast
from narrowcast.errors import InputError, ToleranceError
from narrowcast.formats.tosa import compare_graphs
from narrowcast.options import Checks, Options

needs_reference_model = pytest.mark.skipif(
    not shutil.which("tosa_reference_model"), reason="tosa_reference_model is not on PATH"
)


def two_products(path, gain):
    """No constant shows that the first product is large: only a run does."""
    rng, g, shape = np.random.default_rng(0), Builder(), (1, 16, 16)
    inner = g.matmul(g.input("x", shape), rng.normal(size=shape) * 10, shape, name="../inner,1")
    g.matmul(inner, rng.normal(size=shape) / 10, shape, name="y")
    return g.save(path, "y"), {"x": (rng.normal(size=shape) * gain).astype("f4")}


def test_without_the_program_nothing_is_written_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    source = convnet()[0].save(tmp_path / "m.tosa", "y")
    with pytest.raises(narrowcast.UnverifiedError, match=r"tosa-tools.*--no-verify"):
        narrowcast.convert(source)
    assert list(tmp_path.iterdir()) == [source]
    assert narrowcast.convert(source, weights_only=True).verification.status == "skipped"


def test_weights_that_a_backend_may_flush_stay_wide(tmp_path):
    rng, g, shape = np.random.default_rng(0), Builder(), (1, 16, 16)
    inner = g.matmul(g.input("x", shape), rng.normal(size=shape) * 4e-5, shape, name="inner")
    g.matmul(inner, rng.normal(size=shape), shape, name="y")
    report = narrowcast.convert(g.save(tmp_path / "m.tosa", "y"), verify=False)
    weights = [d for d in report.decisions if d.elements == 256]
    assert [d.converted for d in weights] == [False, True]
    assert "flush" in weights[0].reason


@needs_reference_model
@pytest.mark.parametrize("options", [{}, {"to": "bfloat16", "io": "convert"}])
@pytest.mark.parametrize("build", [convnet, attention])
def test_made_up_inputs(tmp_path, build, options):
    report = narrowcast.convert(build()[0].save(tmp_path / "m.tosa", "y"), **options)
    assert (report.verified, report.verification.inputs) == (True, "made-up")
    assert 0 < report.verification.outputs[0].error < report.verification.tolerance
    assert all(d.converted for d in report.decisions if d.heavy)


@needs_reference_model
def test_measured_ranges_keep_a_product_wide(tmp_path):
    source, inputs = two_products(tmp_path / "m.tosa", gain=2000)
    blind = narrowcast.convert(source, tmp_path / "blind.tosa", verify=False).destination
    assert not np.isfinite(run(blind, inputs)).all()
    report = narrowcast.convert(source, inputs=inputs)
    assert error(run(report.destination, inputs), run(source, inputs)) < 1e-2


@needs_reference_model
def test_a_tight_tolerance_is_met_by_search(tmp_path):
    graph, inputs = convnet()
    source = graph.save(tmp_path / "m.tosa", "y")
    report = narrowcast.convert(source, inputs=inputs, tolerance=2e-4)
    assert "needed to meet the tolerance" in {d.reason for d in report.decisions}
    assert error(run(report.destination, inputs), run(source, inputs)) < 2e-4


@needs_reference_model
def test_a_miss_writes_nothing(tmp_path):
    source, inputs = two_products(tmp_path / "m.tosa", gain=1)
    with pytest.raises(ToleranceError, match="'y' misses"):
        narrowcast.convert(source, inputs=inputs, tolerance=1e-6, io="convert")
    assert list(tmp_path.iterdir()) == [source]


@needs_reference_model
def test_a_graph_that_does_not_run(tmp_path):
    g = Builder()
    g.op("CUSTOM", g.input("x", (2,)), name="y", operator_name="mine", domain_name="us")
    source = g.save(tmp_path / "m.tosa", "y")
    with pytest.raises(InputError, match="the reference model fails"):
        narrowcast.convert(source, inputs={"x": np.ones(2, "f4")})
    assert narrowcast.convert(source).verification.status == "skipped"


@needs_reference_model
def test_comparing_on_inputs_finds_what_the_weights_do_not_show(tmp_path):
    source, inputs = two_products(tmp_path / "m.tosa", gain=2000)
    blind = narrowcast.convert(source, tmp_path / "blind.tosa", verify=False).destination
    sound = narrowcast.convert(source, to="bfloat16", io="convert", inputs=inputs).destination
    options = Options(checks=Checks(inputs=(inputs,)))
    assert narrowcast.compare(source, blind).passed
    assert not compare_graphs(source, blind, options).passed
    result = compare_graphs(source, sound, options)
    assert (result.passed, result.tolerance) == (True, 5e-2)
    assert result.differences[0].error > 0
    with pytest.raises(InputError, match=r"other\.tosa: takes"):
        compare_graphs(source, attention()[0].save(tmp_path / "other.tosa", "y"), options)
