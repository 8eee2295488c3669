import json
import runpy
from pathlib import Path

import hookscope

ROOT = Path(__file__).parents[1]


def test_the_tutorial_runs_on_a_tiny_model(saved, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    cells, names = json.loads(Path("tutorial.ipynb").read_bytes())["cells"], {}
    for source in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
        exec(source, names)
        names["MODEL"] = saved
    assert names["drift"].n.tolist() == [12] * 4
    assert names["probe"].classes == ["bad", "good"]
    assert isinstance(names["found"], hookscope.Attribution) and len(names["found"].sources) == 6


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
