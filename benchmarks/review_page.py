"""Key-to-paint latency of the review page: `python -m benchmarks.review_page LINK`, on a long study."""

import shutil
import sys
import time

import numpy as np
from playwright.sync_api import Page, expect, sync_playwright

KEY_SEQUENCES = {  # (keys, repeat count, seconds between presses)
    "Next slice, 10 keys a second": (["ArrowUp"], 150, 0.1),
    "Next slice, with the key held (30 a second)": (["ArrowUp"], 300, 1 / 30),
    "A jump to the other end": (["Home", "End"], 10, 0.5),
}
# The slice's label is set together with its pixels. A message posted in an animation frame arrives after its paint.
LATENCY_PROBE_SCRIPT = """(last) => {
    const getCurrentSlice = () => Number(document.getElementById("slice-label").textContent.match(/\\d+/)[0]);
    let requestedSlice = getCurrentSlice();
    window.latencies = [];
    addEventListener("keydown", (event) => {
        const slice = (requestedSlice = { ArrowUp: requestedSlice + 1, Home: last, End: 0 }[event.key]);
        const frame = () => {
            const isPending = event.key === "ArrowUp" ? getCurrentSlice() < slice : getCurrentSlice() !== slice;
            if (isPending) return requestAnimationFrame(frame);
            const { port1, port2 } = new MessageChannel();
            port1.onmessage = () => latencies.push(performance.now() - event.timeStamp);
            port2.postMessage(null);
        };
        requestAnimationFrame(frame);
    }, true);
}"""


def measure_latencies(page: Page, keys: list[str], repeat_count: int, interval_seconds: float) -> list[float]:
    """Return the milliseconds from each key press to the frame that shows its slice."""
    for key in keys * repeat_count:
        press_time = time.perf_counter()
        page.keyboard.press(key)
        time.sleep(max(press_time + interval_seconds - time.perf_counter(), 0))
    page.wait_for_timeout(1000)
    return list(page.evaluate("latencies.splice(0)"))


def main(url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(url)
        expect(page.locator("#slice-label")).not_to_be_empty(timeout=3_600_000)
        if (last_slice := int(page.locator("#position").get_attribute("max") or 0)) < 450:
            raise SystemExit("This needs a study of more than 450 slices.")
        page.keyboard.press("End")
        page.wait_for_timeout(2000)
        page.evaluate(LATENCY_PROBE_SCRIPT, last_slice)
        for condition, idle_ms in (("Just opened", 0), ("After 30 idle seconds", 30_000)):
            page.wait_for_timeout(idle_ms)
            for name, key_sequence in KEY_SEQUENCES.items():
                median, p95, maximum = np.percentile(measure_latencies(page, *key_sequence), [50, 95, 100])
                print(
                    f"{condition}. {name}: median {median:.0f} ms, 95th percentile {p95:.0f} ms, worst {maximum:.0f} ms"
                )


if __name__ == "__main__":
    main(sys.argv[1])
