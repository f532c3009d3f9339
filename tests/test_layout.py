"""Imports between the packages point one way."""

import ast
from importlib.util import resolve_name

import pytest
from conftest import ROOT

# A package may import itself and packages of a lower layer. `models` and `data` share a layer.
LAYER_INDICES = {"runtime": 0, "kernels": 1, "models": 2, "data": 2, "inference": 3, "training": 4, "harness": 5}
MODULE_PATHS = sorted(path.relative_to(ROOT) for path in ROOT.glob("cfbcnn_timm/*/**/*.py"))


def list_imported_names(path):
    """Yield the absolute dotted name of every import in `path`, including those inside functions."""
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", MODULE_PATHS, ids=str)
def test_module_imports_only_lower_layers(path):
    package = path.parts[1]
    allowed_packages = [package, *[name for name, index in LAYER_INDICES.items() if index < LAYER_INDICES[package]]]
    allowed_prefixes = tuple(f"cfbcnn_timm.{name}." for name in allowed_packages)
    project_names = [name for name in list_imported_names(path) if name.startswith(("cfbcnn_timm", "cfbcnn_cli"))]
    assert [name for name in project_names if not f"{name}.".startswith(allowed_prefixes)] == []
