import json
import re
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.server import Server

BOARD = json.loads((Path(__file__).parents[2] / "docs" / "grafana.json").read_text())
GRAPHS = [panel for panel in BOARD["panels"] if panel["type"] != "row"]
TARGETS = [target for panel in GRAPHS for target in panel["targets"]]
VARIABLES = {variable["name"]: variable for variable in BOARD["templating"]["list"]}


def test_every_metric_and_label_that_the_board_reads_is_exported(tiny):
    with Server(tiny, "--threads", 1, "--kv-cache-size", "16MB") as server:
        text = server.get("/metrics")[1]
    labels = defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels[sample.name] |= sample.labels.keys()
    for target in TARGETS:
        metrics = re.findall(r"([\w:]+)\{", target["expr"])
        groups = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"]))))
        assert metrics and all(groups <= labels[metric] for metric in metrics), target
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) == groups - {"le"} != set(), target
    metric, label = re.fullmatch(r"label_values\((.*), (.*)\)", VARIABLES["model_name"]["query"]).groups()
    assert label in labels[metric]


def test_every_graph_follows_the_variables():
    assert VARIABLES["datasource"]["type"] == "datasource"
    assert {panel["datasource"]["uid"] for panel in GRAPHS} == {"${datasource}"}
    for target in TARGETS:
        selectors = re.findall(r"\w:\w+(\{.*?\})?", target["expr"])
        assert set(selectors) == {'{model_name=~"$model_name"}'}, target
