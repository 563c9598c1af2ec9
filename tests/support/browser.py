"""Real Chromium, from the PATH, with every console error and outside request noted."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Browser, expect, sync_playwright

PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium() -> Iterator[Browser]:
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Chromium is not installed; run tests/install-services"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextmanager
def new_page(browser: Browser, origin: str, **options: Any) -> Iterator[Any]:
    """`page.errors` must be empty at the end, so a test takes out those that it expects."""
    options.setdefault("viewport", {"width": 1200, "height": 800})
    with browser.new_context(**options) as context:
        page: Any = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.errors = []
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        own = (origin, "blob:", "data:")
        page.on("request", lambda r: r.url.startswith(own) or page.errors.append(f"asked {r.url}"))
        yield page
        assert page.errors == []
