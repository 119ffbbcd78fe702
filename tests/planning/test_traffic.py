from support.onnx_models import dense, normal
from support.rewrites import described, pins, policy_of

from narrowcast.planning.analysis import Analysis
from narrowcast.planning.plan import as_it_is
from narrowcast.planning.planner import Planner
from narrowcast.planning.traffic import traffic, variable_traffic
from narrowcast.reasons import Why


def test_nodes_and_casts_count_and_views_and_weights_do_not():
    body = "t = Transpose(W) h = MatMul(x, t) f = Flatten(h) c = Cast <to = 1> (f) y = Relu(c)"
    policy = policy_of()
    graph = described(dense(body), policy).graph
    sizes = dict.fromkeys(graph.values(), 100)
    assert traffic(as_it_is(graph), sizes) == 2 * 800
    assert traffic(Planner(Analysis(graph, policy)).plan(), sizes) == 2 * 400 + 2 * 600
    moved = {variable.name: count for variable, count in variable_traffic(graph, sizes).items()}
    assert (moved["h_node"], moved["y_node"]) == (800, 800)
    assert not {"t_node", "f_node"} & moved.keys()


def test_a_fused_pattern_counts_as_one_kernel_unless_a_cast_breaks_it():
    body = "h = Relu(x) s = Sigmoid(h) y = Mul(h, s)"
    graph = described(dense(body), policy_of()).graph
    sizes, plan = dict.fromkeys(graph.values(), 100), as_it_is(graph)
    assert traffic(plan, sizes) == sum(variable_traffic(graph, sizes).values()) == 2 * 800
    policy = policy_of(force=("s_node",), keep=("y_node", "h_node"))
    broken = Planner(Analysis(described(dense(body), policy).graph, policy)).plan()
    assert traffic(broken, dict.fromkeys(broken.graph.values(), 100)) == 800 + 400 + 1200 + 2 * 600


def test_a_large_last_product_stays_wide_only_for_many_tokens():
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, W)" for n in range(20))
    body = f"h0 = Relu(x) {layers} y = MatMul(h20, V)"
    model = dense(body, "float[N,1000] y", V=normal(32, 1000, scale=0.1))
    assert pins(model, {"x": normal(64, 32)})["y"] is Why.FEWER_CASTS
    assert "y" not in pins(model, {"x": normal(1, 32)})
    assert "y" not in pins(model, {"x": normal(64, 32)}, io="convert")
