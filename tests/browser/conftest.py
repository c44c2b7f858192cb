import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from browser.chromium import Chromium
from browser.plots import check_plot

DESCRIBE = f"JSON.stringify({Path(__file__).with_name('rendered.js').read_text().rstrip()[:-1]})"


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    browser = Chromium(tmp_path_factory.mktemp("chromium"))
    try:
        browser.open_tab()
        yield browser
    finally:
        browser.close()


@pytest.fixture
def report(chromium, ctl, tmp_path):
    """report(*folders) gives the rendered page, once it has passed what holds for every page."""

    def render(*folders):
        path = tmp_path / "report.html"
        assert ctl("report", *folders, "--html", path).finish().out == ""
        chromium.load(path)
        page = json.loads(chromium.evaluate(DESCRIBE), object_hook=lambda d: SimpleNamespace(**d))
        page.plots = {plot.title: plot for plot in page.plots}
        page.settings = vars(page.settings)
        page.bytes = path.stat().st_size

        assert chromium.reported("Page.javascriptDialogOpening") == []
        requests = chromium.reported("Network.requestWillBeSent")
        assert [request["request"]["url"] for request in requests] == [path.as_uri()]
        # Chromium logs a malformed path, and whatever the page's policy has blocked.
        assert chromium.reported("Log.entryAdded") == []
        assert not page.overflows
        for plot in page.plots.values():
            check_plot(plot)
        return page

    return render
