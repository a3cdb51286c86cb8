"""Opening d2flops's pages in real browsers."""

from contextlib import contextmanager

import pytest
from helpers import program


@contextmanager
def launched(name):
    """The Chromium or Firefox that is installed, since Playwright's own need a download."""
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        if name == "firefox":
            path = program("firefox-esr", "firefox")
            yield driver.firefox.launch(channel="moz-firefox", executable_path=path)
        else:
            path = program("chromium", "chromium-browser", "google-chrome")
            yield driver.chromium.launch(executable_path=path)


@contextmanager
def offline_page(browser, **options):
    """No script on the page may fail, show a dialog or ask for anything."""
    page, trouble = browser.new_page(offline=True, **options), []
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(event, lambda happened: trouble.append(happened))
    yield page
    page.close()
    assert trouble == []
