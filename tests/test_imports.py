"""Imports point one way, as docs/architecture.md lists the packages."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "forerun"
# Each may import only those that follow it.
ORDER = [
    *(
        "__init__",
        "__main__",
        "cli",
        "server",
        "learning",
        "training",
        "bench",
        "llm",
        "prompt_files",
    ),
    *("runtime", "chat", "engine", "speculation", "sampling", "text"),
    *("backends", "kv", "weights", "models"),
    *("config", "drafter", "system", "utils", "errors", "_native"),
]
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports():
    found = {name: set() for name in MODULES}
    for name, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                paths = [f"{node.module}.{one.name}" for one in node.names]
            else:
                paths = [one.name for one in node.names] if isinstance(node, ast.Import) else []
            ours = (one.removeprefix("forerun.") for one in paths if one.startswith("forerun."))
            found[name] |= {one if one in MODULES else one.rpartition(".")[0] for one in ours}
    return found


def package(module):
    return module.partition(".")[0]


def test_every_package_has_its_place():
    assert set(map(package, MODULES)) == set(ORDER)


def test_no_import_points_up():
    pairs = [(name, other) for name, others in imports().items() for other in others]
    assert len(pairs) > 100
    upward = [(a, b) for a, b in pairs if ORDER.index(package(b)) < ORDER.index(package(a))]
    assert upward == []


def test_no_imports_form_a_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("engine.engine") < order.index("llm")


def test_no_two_modules_share_a_name():
    """Except that any package may state its interface in a `base`."""
    counts = Counter(path.stem for path in MODULES.values())
    assert {name for name, count in counts.items() if count > 1} == {"__init__", "base"}


SYSTEM_MODULES = "ctypes fcntl mmap msvcrt psutil pty resource select signal termios"
SYSTEM_CALLS = "fork geteuid getuid kill open pread preadv register_at_fork sched_getaffinity"


def uses_of_the_system(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names=names):
                yield from {one.name for one in names} & set(SYSTEM_MODULES.split())
            case ast.ImportFrom(module=module) if module in SYSTEM_MODULES.split():
                yield module
            case ast.Attribute(value=ast.Name(id="os"), attr=name) if name in SYSTEM_CALLS.split():
                yield f"os.{name}"
            case ast.Attribute(value=ast.Name(id="sys"), attr="platform"):
                yield "sys.platform"
            case ast.Constant(value=str(text)) if text.startswith(("/proc/", "/sys/", "/dev/")):
                yield text


def test_only_the_system_package_depends_on_the_operating_system():
    users = {name for name, path in MODULES.items() if any(uses_of_the_system(path))}
    assert "system.cores" in users
    assert {name for name in users if package(name) != "system"} == set()
