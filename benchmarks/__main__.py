"""Runs a benchmark, as in `python benchmarks summary --help`. Without a name, lists them all."""

import ast
import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).parent


def headline(path: Path) -> str:
    return (ast.get_docstring(ast.parse(path.read_text())) or "").partition("\n")[0]


def main() -> None:
    paths = [*sorted(ROOT.glob("*/*.py")), ROOT / "gpu.py"]
    scripts = {path.stem: path for path in paths if "\ndef main(" in path.read_text()}
    if not (path := scripts.get("".join(sys.argv[1:2]))):
        listing = "\n".join(f"  {name:20}{headline(path)}" for name, path in scripts.items())
        raise SystemExit(f"usage: python benchmarks NAME [ARGUMENTS]\n\n{listing}")
    sys.argv[:2] = [f"benchmarks {path.stem}"]
    importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)).main()


if __name__ == "__main__":
    main()
