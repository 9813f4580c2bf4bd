"""The order of imports within the package."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pyg_sets"
# Each may import only those after it.
ORDER = [
    *("__main__", "cli", "training", "storage", "export", "capture", "viz", "datasets"),
    *("transforms", "grow", "architecture", "models", "nn", "ops", "data", "testing"),
]
# The only places that may import these.
HOMES = {
    **dict.fromkeys(("numba", "llvmlite", "pyg_sets.ops.cpu", "pyg_sets.ops.cuda"), "ops/"),
    "triton": "ops/cuda/",
    "lightning": "training/",
    "matplotlib": ("viz/", "training/pictures.py"),
    "safetensors": "storage.py",
    **dict.fromkeys(("pandas", "trimesh"), "datasets/"),
}


def imports():
    """Each file's place in the package, with the full names that it imports."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(PACKAGE).as_posix(), prefix + alias.name


def test_imports_point_down():
    for place, name in imports():
        own = place.partition("/")[0].removesuffix(".py")
        if own != "__init__" and name.partition(".")[0] == "pyg_sets":
            # The package itself reaches every module, so only the command may import it.
            allowed = {*ORDER[ORDER.index(own) :], "__version__", *[""] * (own == "cli")}
            assert f"{name}.".split(".")[1] in allowed, (place, name)


def test_kernels_and_heavy_libraries_stay_in_their_places():
    for place, name in imports():
        for library, home in HOMES.items():
            assert not f"{name}.".startswith(f"{library}.") or place.startswith(home), (place, name)
