"""Tests of the import graph inside `ndg_rl.evaluation`."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import ndg_rl

PACKAGE_DIRECTORY = Path(ndg_rl.__file__).parent / "evaluation"


@pytest.mark.parametrize("depth", [1, 2], ids=["subpackages", "modules"])
def test_import_graph_is_acyclic(depth):
    graph = defaultdict(set)
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        importer = path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts[:depth]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ndg_rl.evaluation."):
                graph[importer] |= {tuple(node.module.split(".")[2:][:depth])} - {importer}
    assert graph
    graphlib.TopologicalSorter(graph).prepare()  # Raises `CycleError` if there is a cycle.
