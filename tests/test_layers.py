"""Imports point one way, as docs/architecture.md lists them."""

import ast
import graphlib
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "forerun"
LAYERS = [
    "__init__ __main__",
    "cli",
    "server training llm",
    "bench",
    "assembly lineup drafters placement loading loading_torch model head provenance siblings "
    "intake conversation prompts settings",
    "engine",
    "speculation",
    "sampling text",
    "backends",
    "models",
    "tree errors checks files machine progress _native",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports():
    modules = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    found = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("forerun"):
                paths = (f"{node.module}.{one.name}".partition(".")[2] for one in node.names)
                found[name] |= {p if p in modules else p.rsplit(".", 1)[0] for p in paths}
    return found


def test_no_import_points_up():
    def depth(module):
        return DEPTH[module.partition(".")[0]]

    pairs = [(name, other) for name, others in imports().items() for other in others]
    assert len(pairs) > 100
    assert [(name, other) for name, other in pairs if depth(other) < depth(name)] == []


def test_no_imports_form_a_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("engine.loop") < order.index("llm")
