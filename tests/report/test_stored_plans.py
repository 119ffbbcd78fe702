"""Reports that earlier releases wrote open whole, and replay to the models that they made."""

import json

import pytest
from support.stored_plans import JOBS, STORED, listing, stored_report

import narrowcast

VERSIONS = (1, 2)
CASES = [(name, v) for name, job in JOBS.items() for v in VERSIONS if job.since <= v]


def decisions(report):
    """Each with its types, and with its reason if it stayed wide."""
    facts = ("kind", "name", "variable", "before", "after")
    return sorted(
        [*(entry[fact] for fact in facts), entry["after"] == entry["before"] and entry["reason"]]
        for entry in report["decisions"]
    )


def assert_nothing_is_lost(old, new):
    assert old.keys() <= new.keys()
    assert old["settings"].items() <= new["settings"].items()
    assert decisions(new) == decisions(old)
    assert all(entry.keys() <= new["decisions"][0].keys() for entry in old["decisions"])
    assert new["rewrites"] == old.get("rewrites", [])
    parts = {part["part"]: part for part in new["parts"]}
    for part in old.get("parts", []):
        assert_nothing_is_lost(part, parts[part["part"]])


@pytest.mark.parametrize(("name", "version"), CASES)
def test_a_stored_report_replays_to_the_same_result(name, version, tmp_path):
    source, plan = JOBS[name].make_source(tmp_path), stored_report(name, version)
    (results := tmp_path / "results").mkdir()
    narrowcast.convert(source, results / source.name, plan=plan, report=tmp_path / "report.json")
    assert listing(results) == plan.with_suffix(".txt").read_text().splitlines()
    assert_nothing_is_lost(*(json.loads(p.read_text()) for p in (plan, tmp_path / "report.json")))


def test_every_rewrite_of_version_2_is_among_them():
    reports = [json.loads(path.read_text()) for path in STORED.glob("version_2/*.json")]
    assert {rewrite["kind"] for report in reports for rewrite in report["rewrites"]} == {
        *("selected mask", "shifted mask", "empty mask", "norm", "scale", "opset"),
        *("LayerNormalization", "RMSNormalization", "Gelu"),
        *("split", "fixed shape", "size before transpose"),
    }
