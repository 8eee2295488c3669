import shutil

import pytest


@pytest.fixture
def visit():
    """Open a report in Chromium. It must raise no error and ask for nothing."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    faults = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program).new_page(offline=True, has_touch=True)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request)
        )

        def visit(path, drawn="#scatter .point", size=None):
            if size:
                page.set_viewport_size(size)
            page.goto(path.as_uri(), timeout=120_000)
            page.wait_for_selector(drawn, timeout=120_000)
            return page

        yield visit
        assert page.evaluate("window.broken") is None
    assert not faults
