import contextlib
import os
import re
import shutil

import pytest


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("there is no chromium on PATH")
    playwright.expect.set_options(timeout=20_000)
    with (
        playwright.sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=chromium)) as browser,
    ):
        page, problems = browser.new_page(viewport={"width": 1280, "height": 720}), []
        page.on("dialog", lambda dialog: problems.append("a name ran as a script"))
        page.on("pageerror", lambda error: "selective" in (error.stack or "") and problems.append(error))
        # TensorBoard's own page may ask for fonts. Nothing leaves this machine, and the tab must not ask.
        page.route(
            re.compile(r"^https?://(?!127\.0\.0\.1)"),
            lambda route: (route.request.frame.parent_frame and problems.append(route.request.url), route.abort()),
        )
        page.expect = playwright.expect
        yield page
        assert not problems
