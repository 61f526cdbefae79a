"""Imports point one way, as docs/architecture.md lays out."""

import ast
from pathlib import Path

import jmjax

LAYERS = [
    "cli",
    "study",
    "model",
    "results",
    "plots",
    "predict",
    "simulate",
    "comparators",
    "infer",
    "integrate",
    "data",
    "datasets",
    "spec",
    "kernels",
    "runtime",
    "errors",
]
PACKAGE = Path(jmjax.__file__).parent


def imports():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in (
            ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if not layer.startswith("__") else ()
        ):
            if isinstance(node, ast.ImportFrom):
                yield path.name, layer, node.module.split(".")
            elif isinstance(node, ast.Import):
                yield from ((path.name, layer, alias.name.split(".")) for alias in node.names)


def test_no_module_imports_from_a_layer_above():
    own = [(file, layer, name[1]) for file, layer, name in imports() if name[0] == "jmjax" and name[1:]]
    assert len(own) > 100
    assert [row for row in own if LAYERS.index(row[2]) < LAYERS.index(row[1])] == []


def test_pandas_stays_at_the_edges():
    assert {layer for _, layer, name in imports() if name[0] == "pandas"} <= {
        "cli",
        "study",
        "results",
        "plots",
        "data",
        "datasets",
    }
