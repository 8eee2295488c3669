import ast
import graphlib
import re
from pathlib import Path

import pytest

import hookscope

PACKAGE = Path(hookscope.__file__).parent
ORDER = [
    "core",
    "model",
    "chats",
    "data",
    "text",
    "store",
    "hooks",
    "engine",
    "pages",
    "analysis",
    "api",
    "apps",
    "cli",
]
# All that the study, attribute and scan take from engine/, hooks/ and model/. docs/development.md describes them.
INNER_INTERFACE = {"Model", "loading_dtype", "name_or_path", "find_stack", "team_of", "Sites", "KnockOut", "StateEdit"}
INNER_INTERFACE |= {"distributions", "BLOCK_WISE", "estimate", "obstacle", "GradientEstimate"}
FILES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
FILES = {name.removesuffix(".__init__"): path for name, path in FILES.items()} | {"hookscope": PACKAGE / "__init__.pyi"}


def imported_folders(source):
    """Imports within functions count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                top, folder, *_ = [*filter(None, parts), None]
                if top == "hookscope" and folder in ORDER:
                    yield folder


@pytest.mark.parametrize(
    "line", ["import hookscope.cli.parser", "from hookscope import cli", "from hookscope.cli import x"]
)
def test_every_form_of_import_is_seen(line):
    assert list(imported_folders(f"def f():\n    {line}")) == ["cli"]


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_from_those_before_it(folder):
    later = set(ORDER[ORDER.index(folder) + 1 :])
    found = {path.name: later & {*imported_folders(path.read_bytes())} for path in (PACKAGE / folder).rglob("*.py")}
    assert found and not {name: folders for name, folders in found.items() if folders}


def test_there_are_no_loose_modules():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)


def imported_files(path):
    """Under TYPE_CHECKING and within functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = f"hookscope.{node.module}" if node.level else node.module
            yield from (f"{home}.{alias.name}" if f"{home}.{alias.name}" in FILES else home for alias in node.names)


def test_no_files_import_each_other_in_a_circle():
    imports = {name: FILES.keys() & imported_files(path) for name, path in FILES.items()}
    assert "hookscope.apps.explain.views" in imports["hookscope.apps.explain.result"]
    graphlib.TopologicalSorter(imports).prepare()  # which raises, with the circle


def test_the_applications_stand_on_a_few_described_names():
    taken = set()
    for path in (path for app in ("study", "explain", "monitor") for path in (PACKAGE / "apps" / app).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                taken |= {
                    name.split(".")[-1] for name in names if re.search(r"hookscope\.(engine|hooks|model)\b", name)
                }
    assert taken == INNER_INTERFACE and len(taken) <= 15
    manual = (PACKAGE.parent / "docs" / "development.md").read_text("utf-8")
    assert [name for name in taken if f"`{name}`" not in manual] == []


def test_the_toolkit_knows_no_file_of_an_application():
    names = re.compile(r"\b(study|answers|causal|models|scan|attribution)\.(json|csv|html)\b")
    toolkit = (path for folder in ORDER[: ORDER.index("apps")] for path in (PACKAGE / folder).rglob("*.py"))
    assert [path.name for path in toolkit if names.search(path.read_text("utf-8"))] == []
