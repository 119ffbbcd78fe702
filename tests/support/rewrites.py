"""Rewriting a small model, with ranges that onnxruntime measures."""

import numpy as np
import onnx
from onnx import helper
from support.onnx_models import run_unoptimized

from narrowcast.formats.onnx.files import functions, reader, tidying, writer
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.rewrites import rewrite
from narrowcast.options import Overrides, Policy, parse_targets
from narrowcast.planning.analysis import Analysis, Range
from narrowcast.planning.planner import Planner

LOWEST = float(np.finfo(np.float32).min)


def policy_of(to="float16", keep=(), keep_op=(), force=(), replay=None, **settings):
    plan = None if replay is None else ()
    overrides = Overrides(keep=keep, keep_op=keep_op, force=force, plan=plan, rewrites=replay or ())
    return Policy(targets=parse_targets([to]), overrides=overrides, **settings)


def described(proto, policy):
    model = reader.read(proto)
    tidying.tidy(model)
    functions.specialize(model)
    return describe(model, policy.targets)


def measured(proto, feeds):
    """The ranges of the main graph's values."""
    probed = onnx.ModelProto.FromString(proto.SerializeToString())
    names = [name for node in proto.graph.node for name in node.output if name]
    del probed.graph.output[:]
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, run_unoptimized(probed, feeds), strict=True))
    return {
        name: Range(float(np.abs(x[np.isfinite(x)]).max(initial=0)), 4, x.size)
        for name, x in values.items()
        if x.dtype == np.float32
    }


def rewritten(proto, feeds=None, **settings):
    """The float32 model after the rewrites, and all that `rewrite` returns."""
    policy = policy_of(**settings)
    original = described(proto, policy)
    known = {original.graph: original}
    result = rewrite(original, policy, known, measured(proto, feeds) if feeds else {})
    model = known[result.graph].model.copy()
    functions.merge(model)
    after = writer.to_proto(model)
    onnx.checker.check_model(after, full_check=True)
    return after, result


def rewrites_of(proto, feeds=None, **settings):
    return rewritten(proto, feeds, **settings)[1].rewrites


def kinds(result):
    return [rewrite.kind for rewrite in result.rewrites]


def pins(proto, feeds=None, rewrites=False, **settings):
    """The kind of reason for each node that stays wide, by the name of its result."""
    policy = policy_of(**settings)
    description, ranges = described(proto, policy), measured(proto, feeds) if feeds else {}
    graph = description.graph
    if rewrites:
        graph, ranges = rewrite(description, policy, {}, ranges)[:2]
    seen = {value: ranges[value.key] for value in graph.values() if value.key in ranges}
    plan = Planner(Analysis(graph, policy, seen)).plan()
    return {
        value.name: plan.reason(value.variable).kind
        for value in graph.values()
        if value.variable and not value.tensor and not plan.converts(value.variable)
    }


def assert_same(before, after, feeds, within=1e-5):
    """Row by row, so that a large row hides no other. NaNs must be in the same places."""
    for got, want in zip(
        run_unoptimized(after, feeds), run_unoptimized(before, feeds), strict=True
    ):
        assert got.shape == want.shape
        assert np.array_equal(np.isnan(got), np.isnan(want))
        got, want = np.nan_to_num(got), np.nan_to_num(want)
        assert (np.abs(got - want) <= within * np.abs(want).max(-1, keepdims=True)).all()


def ops(proto):
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]
