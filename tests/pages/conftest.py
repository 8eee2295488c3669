import shutil
import time

import pytest

PATIENCE = 120_000  # milliseconds, which a busy machine may take for anything


@pytest.fixture
def visit():
    """Open a report in Chromium. It must raise no error and ask for nothing."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    faults = []
    playwright.expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program).new_page(offline=True, has_touch=True)
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request)
        )

        def visit(path, drawn="#scatter .point", size=None, anchor=""):
            if size:
                page.set_viewport_size(size)
            page.goto(path.as_uri() + anchor)
            page.wait_for_selector(drawn)
            return page

        yield visit
        assert page.evaluate("window.broken") is None
    assert not faults


@pytest.fixture
def expect():
    """Playwright's assertions, which wait until they hold."""
    return pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def until():
    """Wait until a function gives the wanted value. It serves where `expect` has no assertion."""

    def until(read, wanted=True):
        deadline = time.monotonic() + PATIENCE / 1000
        while (found := read()) != wanted and time.monotonic() < deadline:
            time.sleep(0.05)
        assert found == wanted

    return until
