"""The order of imports within the package, and the code in the manual."""

import ast
import re
from pathlib import Path

import pytest

from pyg_sets.models import registry

ROOT = Path(__file__).parents[1]
# Each may import only those after it.
ORDER = [
    *("__main__", "cli", "training", "storage", "export", "viz", "datasets", "transforms"),
    *("grow", "models", "nn", "ops", "data", "testing"),
]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_point_down():
    for path in (ROOT / "pyg_sets").rglob("*.py"):
        own = path.relative_to(ROOT / "pyg_sets").parts[0].removesuffix(".py")
        if own != "__init__":
            used = {name.split(".")[1] for name in imported(path) if name.startswith("pyg_sets.")}
            assert used <= {*ORDER[ORDER.index(own) :], "__version__"}, path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))  # A page registers a model.
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target
    scope = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), scope)
