"""Headless Chromium, controlled through the DevTools protocol over a pair of pipes."""

import json
import os
import select
import subprocess
import time

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
TIMEOUT_SECONDS = 60


class Browser:
    def __init__(self, executable, profile_directory):
        flags = [
            *CHROMIUM_FLAGS.split(),
            f"--user-data-dir={profile_directory}",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        # Chromium reads commands from file descriptor 3, and writes responses to 4.
        shell_command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self.process = subprocess.Popen(
            [*shell_command, executable, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.events, self._read_buffer, self._command_id, self._session_params = [], b"", 0, {}
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session_params = self.send_command("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.send_command(f"{domain}.enable")
        self.resize_viewport(1240, 900)

    def _receive_message(self):
        while b"\0" not in self._read_buffer:
            assert select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0], (
                f"Chromium sent no message within {TIMEOUT_SECONDS} seconds."
            )
            chunk = self.process.stdout.read(2**20)
            assert chunk, f"Chromium (pid {self.process.pid}) closed its pipe; expected a message."
            self._read_buffer += chunk
        message, _, self._read_buffer = self._read_buffer.partition(b"\0")
        self.events.append(json.loads(message))

    def _wait_until(self, predicate):
        while not (event := next(filter(predicate, self.events), None)):
            self._receive_message()
        self.events.remove(event)
        return event

    def send_command(self, method, **params):
        self._command_id += 1
        command = {"id": self._command_id, "method": method, "params": params, **self._session_params}
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        response = self._wait_until(lambda event: event.get("id") == self._command_id)
        assert "error" not in response, response
        return response["result"]

    def wait_for_event(self, method, **expected_params):
        return self._wait_until(
            lambda event: event.get("method") == method and expected_params.items() <= event["params"].items()
        )

    def resize_viewport(self, width, height):
        self.send_command(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def open_file(self, path):
        self.events.clear()
        self.send_command("Page.navigate", url=path.as_uri())
        self.wait_for_event("Page.loadEventFired")

    def reload_page(self):
        self.events.clear()
        self.send_command("Page.reload")
        self.wait_for_event("Page.loadEventFired")

    def wait_for_selector(self, selector):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.get_texts(selector):
            assert time.monotonic() < deadline, (
                f"No element matched the selector {selector!r} within {TIMEOUT_SECONDS} seconds."
            )
            time.sleep(0.05)

    def evaluate_script(self, expression):
        response = self.send_command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_texts(self, selector):
        return self.evaluate_script(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent.trim())"
        )

    def get_visible_texts(self, selector):
        """Return the texts of the visible elements that match `selector`."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate_script(
            f"{elements}.filter(e => e.checkVisibility()).map(e => e.innerText.trim())"
        )

    def get_bounding_box(self, selector):
        return self.evaluate_script(
            f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()"
        )

    def click_element(self, selector, click_count=1):
        """Send mouse events to the center of `selector`, so that a hidden or covered element is not clicked.

        A `click_count` of 2 sends the second click of a double click.
        """
        self.evaluate_script(
            f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'nearest'}})"
        )
        bounding_box = self.get_bounding_box(selector)
        center = {
            "x": bounding_box["x"] + bounding_box["width"] / 2,
            "y": bounding_box["y"] + bounding_box["height"] / 2,
        }
        for event_type in ("mousePressed", "mouseReleased"):
            self.send_command(
                "Input.dispatchMouseEvent", type=event_type, button="left", clickCount=click_count, **center
            )

    def press_key(self, key):
        """Send key events for the character `key`. Like a real key press, this can activate a focused button."""
        key_params = {"key": key, "windowsVirtualKeyCode": ord(key)}
        self.send_command("Input.dispatchKeyEvent", type="keyDown", text=key, **key_params)
        self.send_command("Input.dispatchKeyEvent", type="keyUp", **key_params)

    def download_file(self, selector, output_directory):
        """Click `selector`, and return the path of the file that it downloads to `output_directory`."""
        self.send_command(
            "Browser.setDownloadBehavior",
            behavior="allow",
            downloadPath=str(output_directory),
            eventsEnabled=True,
        )
        self.click_element(selector)
        name = self.wait_for_event("Browser.downloadWillBegin")["params"]["suggestedFilename"]
        self.wait_for_event("Browser.downloadProgress", state="completed")
        return output_directory / name

    @property
    def requested_urls(self):
        """The URLs that the page has requested since it was opened, excluding data URLs."""
        request_params = [
            event["params"] for event in self.events if event.get("method") == "Network.requestWillBeSent"
        ]
        return [
            params["request"]["url"]
            for params in request_params
            if not params["request"]["url"].startswith("data:")
        ]

    @property
    def error_events(self):
        """The events for script exceptions and browser log entries, such as blocked resources."""
        return [
            event
            for event in self.events
            if event.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded")
        ]

    def close(self):
        self.process.stdin.close()
        self.process.wait(TIMEOUT_SECONDS)
        self.process.stdout.close()
