"""The package's modules import one another in one direction, inside functions too."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "python" / "reloom"


def named_in(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        return [each.value for each in node.args if isinstance(each, ast.Constant)]
    return []


def imports_of(package):
    """A module also runs the packages above what it imports, but for those that it is in."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for file in package.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            for imported in named_in(node):
                chain = [each for each in files if f"{imported}.".startswith(f"{each}.")]
                if chain and not imported.startswith("reloom._core"):
                    graph[name].add(max(chain, key=len))
                    graph[name].update(e for e in chain if not f"{name}.".startswith(f"{e}."))
    return graph


def test_the_package_has_no_circle_of_imports():
    graph = imports_of(PACKAGE)
    assert "reloom._weights" in graph["reloom._verify"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "line", ["from p.sub.leaf import x", "import p.sub", "import_module('p.sub.leaf')"]
)
def test_a_circle_through_a_function_and_a_package_is_found(tmp_path, line):
    files = {"a": f"def f():\n    {line}", "sub/__init__": "from p import a", "sub/leaf": ""}
    (tmp_path / "p/sub").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / f"p/{name}.py").write_text(text)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(tmp_path / "p")).prepare()
