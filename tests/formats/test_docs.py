import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", sorted(path.name for path in DOCS.glob("*.md")))
def test_generated_sections_are_current(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert runpy.run_path(DOCS / "generate.py")["rendered"](text) == text, "run python docs/generate.py"
