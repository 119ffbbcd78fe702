from support.onnx_models import dense, normal
from support.rewrites import described, policy_of

from narrowcast.planning import analysis


def test_a_second_graph_has_only_its_new_weights_read(monkeypatch):
    read, measure = [], analysis.measure

    def recording(jobs, progress):
        read.append([tensor.name for tensor, _ in jobs])
        return measure(jobs, progress)

    monkeypatch.setattr(analysis, "measure", recording)
    measurer, shared, peaks = analysis.Measurer(), normal(32, 32), []
    for changed in (shared * 2, shared * 4):
        model = dense("h = MatMul(x, W) y = MatMul(h, V)", W=shared, V=changed)
        stats = measurer(described(model, policy_of()).graph)
        peaks.append({value.name: found.peak for value, found in stats.items()})
    assert read == [["W", "V"], ["V"]]
    assert peaks[1] == {"W": peaks[0]["W"], "V": 2 * peaks[0]["V"]}
