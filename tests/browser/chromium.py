"""Headless Chromium, driven through its DevTools protocol over a pair of pipes."""

import json
import os
import select
import signal
import subprocess

from harness import PATIENCE_S

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    # Chromium's own sandbox refuses root, which CI is. It opens only pages that the tests made.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    # Neither the browser nor a page can reach a network. A page's attempts are still reported.
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Chromium:
    """One tab. `events` has all that the browser has reported since the page was opened."""

    def __init__(self, folder):
        # Chromium reads commands from descriptor 3, and answers on 4.
        wrapper = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        self.log = folder / "chromium.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, *FLAGS, f"--user-data-dir={folder / 'profile'}", "about:blank"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env={**os.environ, "XDG_CONFIG_HOME": str(folder), "XDG_CACHE_HOME": str(folder)},
                start_new_session=True,
            )
        self.events, self._unread, self._calls, self._session = [], b"", 0, {}

    def open_tab(self):
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")
        size = {"width": 1000, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def _receive(self):
        while b"\0" not in self._unread:
            is_ready = select.select([self.process.stdout], [], [], PATIENCE_S)[0]
            chunk = is_ready and self.process.stdout.read(1 << 20)
            assert chunk, f"Chromium does not answer:\n{self.log.read_text()}"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        # A script that opens a dialog would otherwise stall the test instead of failing it.
        if message.get("method") == "Page.javascriptDialogOpening":
            self._send("Page.handleJavaScriptDialog", accept=False)
        return message

    def _send(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        return self._calls

    def call(self, method, **params):
        number = self._send(method, **params)
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def reported(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def load(self, path):
        self.evaluate("0")  # The previous page's last events come before this answer.
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.reported("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
