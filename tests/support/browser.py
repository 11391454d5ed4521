"""Headless Chromium, driven through its DevTools protocol over a pair of pipes."""

import base64
import fcntl
import json
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --remote-debugging-pipe"
)
_TIMEOUT_SECONDS = 120


def find_chromium():
    """Return the path of the browser, or None. KPROF_CHROMIUM can name one."""
    names = (os.environ.get("KPROF_CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, filter(None, names))), None)


class Browser:
    """A browser with one offline tab. Calling it evaluates a JavaScript expression in the tab."""

    def __init__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        child_input, self._commands = os.pipe()
        self._replies, child_output = os.pipe()
        # Chromium uses descriptors 3 and 4. Move the pipes clear of those, for bash to redirect.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (child_input, child_output)]
        flags = [*_FLAGS.split(), f"--user-data-dir={self._profile.name}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # it will not start as root otherwise
        self._process = subprocess.Popen(
            ["bash", "-c", 'exec "$@" 3<&{} 4>&{}'.format(*ends), "-", find_chromium(), *flags],
            pass_fds=ends,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for end in (child_input, child_output, *ends):
            os.close(end)
        self._unread = b""
        self._last_id = 0
        self._session = {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        offline = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self.call("Network.emulateNetworkConditions", offline=True, **offline)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._commands)  # this makes Chromium quit
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        os.close(self._replies)
        self._profile.cleanup()

    def call(self, method, **params):
        """Send a DevTools command, and return its result. Events that arrive go in `events`."""
        self._last_id += 1
        message = {"id": self._last_id, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != self._last_id:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], _TIMEOUT_SECONDS)[0], "Chromium timed out"
            data = os.read(self._replies, 1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(
        self, path, width=1280, height=900, scheme="light", scripts=True, fragment="", is_whole=True
    ):
        """Load a report. In expressions, `view` is then the page's `Timeline` object."""
        self._set_size(width, height)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])
        self.call("Emulation.setScriptExecutionDisabled", value=not scripts)
        # Otherwise the browser might keep the scroll position, or only move within the page.
        if self("location.pathname") == Path(path).resolve().as_uri().removeprefix("file://"):
            self._load("Page.navigate", scripts=False, url="about:blank")
        self._load(
            "Page.navigate", scripts and is_whole, url=Path(path).resolve().as_uri() + fragment
        )

    def resize(self, width, height):
        self._set_size(width, height)
        self.wait_until(f"innerWidth === {width}")
        self.settle()

    def _set_size(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def reload(self):
        self._load("Page.reload", scripts=True)

    def go(self, steps):
        """Go back (-1) or forward (1) within the page, and wait until it has arrived."""
        listen = "addEventListener('popstate', () => done(), {once: true})"
        self(f"new Promise((done) => {{ {listen}; history.go({steps}); }})")
        self.settle()

    def wait_until(self, condition):
        """Wait for a frame in which a JavaScript expression is true."""
        check = f"const check = () => ({condition}) ? done() : requestAnimationFrame(check)"
        self(f"new Promise((done) => {{ {check}; check(); }})")

    def _load(self, method, scripts, **params):
        self.events = []
        self.call(method, **params)
        while not self._event_params("Page.loadEventFired"):
            self.events.append(self._read())
        if scripts:
            self("ready.then(({view}) => void (window.view = view), () => {})")

    def __call__(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def settle(self):
        """Wait until the page has drawn its next frame."""
        self("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def mouse(self, kind, x, y, **params):
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, **params)
        self.settle()

    def click_at(self, x, y, count=1):
        for kind in ("Pressed", "Released"):
            self.mouse(kind, x, y, button="left", clickCount=count)

    def press(self, *keys):
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            code = {"Enter": 13, "Tab": 9}.get(key, 0)
            for kind in ("keyDown", "keyUp"):
                event = {"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code}
                self.call("Input.dispatchKeyEvent", **event)
        self.settle()

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def _event_params(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    @property
    def requests(self):
        """The URLs that the page has requested."""
        urls = (
            params["request"]["url"] for params in self._event_params("Network.requestWillBeSent")
        )
        return [url for url in urls if not url.startswith("data:")]

    @property
    def errors(self):
        """Uncaught exceptions, and whatever the page's security policy refused."""
        logged = [params["entry"] for params in self._event_params("Log.entryAdded")]
        logged_errors = [entry for entry in logged if entry["level"] == "error"]
        return self._event_params("Runtime.exceptionThrown") + logged_errors
