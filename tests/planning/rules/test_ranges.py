import pytest
from support.onnx_models import causes, dense, normal

from narrowcast.reasons import Why


@pytest.mark.parametrize(("scale", "why"), [(12, Why.MEASURED_LARGE), (5e-4, Why.MEASURED_SMALL)])
def test_a_value_near_a_limit_is_pinned_although_the_samples_fit(scale, why):
    body = "a = MatMul(x, V) b = MatMul(a, V) t = Tanh(b) y = MatMul(t, W)"
    model = dense(body, V=normal(32, 32, scale=scale))
    assert "b" not in causes(model)
    assert causes(model, verify=True)["b"] is why


def test_a_tensor_that_does_not_fit_stays_with_its_reader():
    found = causes(dense("h = MatMul(x, W) y = MatMul(h, V)", V=normal(32, 32, scale=1e5)))
    assert (found["V"], found["y"]) == (Why.OVERFLOW, Why.EXTREME)
    assert "h" not in found


def test_what_a_large_factor_feeds_stays_until_the_range_is_back():
    body = "h = MatMul(x, W) big = Mul(h, k) r = Relu(big) back = Div(r, k) y = MatMul(back, W)"
    found = causes(dense(body, k=50_000.0))
    assert [found.get(name) for name in ("big", "r", "back")] == [Why.EXTREME] * 3
    assert found["y"] is Why.INTERFACE  # the output, and not its node
