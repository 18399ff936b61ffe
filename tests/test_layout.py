"""Static checks of the package: each layer imports only from earlier layers, and nothing uses pickle."""

import ast
import graphlib
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "ndg_rl"
LAYERS = [
    "corpus",
    "kernels",
    "jobs",
    "models",
    "decoding",
    "pretraining",
    "rewards",
    "tasks",
    "envs",
    "agents",
    "evaluation",
    "cli",
]


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def get_layer_index(name):
    """Return the index of `name` in `LAYERS`, or -1 for a root module, which precedes every layer."""
    return LAYERS.index(name) if name in LAYERS else -1


def test_layers_import_only_earlier_layers():
    source_paths = [
        path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if path not in (PACKAGE_DIRECTORY / "__init__.py", PACKAGE_DIRECTORY / "__main__.py")
    ]
    assert {path.parent.name for path in source_paths} >= set(LAYERS)
    violations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)} imports {name}"
        for path in source_paths
        for name in iter_imports(path)
        if name.startswith("ndg_rl.")
        and get_layer_index(name.split(".")[1])
        > get_layer_index(path.relative_to(PACKAGE_DIRECTORY).parts[0])
    ]
    assert violations == []


def test_envs_has_no_import_cycle():
    graph = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): {
            name.rpartition(".")[0] for name in iter_imports(path)
        }
        for path in (PACKAGE_DIRECTORY / "envs").rglob("*.py")
    }
    assert "ndg_rl.envs.planning" in graph["ndg_rl.envs.simulator"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises `CycleError` if there is a cycle.


def test_package_does_not_use_pickle():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        assert not {name.split(".")[0] for name in iter_imports(path)} & {
            "pickle",
            "cloudpickle",
            "shelve",
        }
        assert "torch.load(" not in path.read_text(encoding="utf-8").replace("safetensors.torch.load(", "")
