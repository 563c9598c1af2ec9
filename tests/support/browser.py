"""Real Chromium, from the PATH, with every console error and outside request noted."""

import re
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


def sign_in(page, cluster, token=None):
    page.goto(cluster.url)
    page.get_by_label("Token").fill(token or cluster.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()


def figure(page, name):
    return page.locator(".figures > div", has=page.get_by_text(name, exact=True)).locator("dd")


def refusals(page):
    """The browser logs each answer of 4xx as an error."""
    statuses = [re.search(r"status of (4\d\d)", error) for error in page.errors]
    page.errors[:] = [
        error for error, status in zip(page.errors, statuses, strict=True) if not status
    ]
    return [int(status[1]) for status in statuses if status]
