"""The review page in Chromium, which must be installed from the system's packages."""

import re
import shutil
from threading import Event

import pytest
from playwright.sync_api import expect, sync_playwright

from easylens_review.scanner import VersionScanner
from spot_studies import write_series

expect.set_options(timeout=60_000)
STAGING_TIMEOUT_MS = 300_000  # it fits a version, and scans with both


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "These tests need `chromium` on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """Return a function that opens a tab. Script errors, CSP violations and external requests fail the test."""
    context, violations = browser.new_context(viewport={"width": 1280, "height": 800}), []

    def open_tab(review):
        page = context.new_page()
        page.on("pageerror", violations.append)
        page.on("console", lambda line: "Content Security" in line.text and violations.append(line.text))
        page.on(
            "request", lambda request: request.url.startswith((review.url, "data:")) or violations.append(request.url)
        )
        page.goto(review.url)
        expect(page.locator("#slice-label")).not_to_be_empty()
        return page

    yield open_tab
    context.close()
    assert not violations


def convert_to_screen(page, x, y):
    """Return the screen coordinates of a pixel of the 96x96 slice, at the default zoom."""
    box = page.locator("#slice").bounding_box()
    scale = min(box["width"], box["height"]) / 96
    return box["x"] + box["width"] / 2 + (x - 48) * scale, box["y"] + box["height"] / 2 + (y - 48) * scale


def read_gray_level(page, x, y):
    return page.locator("#slice").evaluate(
        """(canvas, [x, y]) => {
            const box = canvas.getBoundingClientRect();
            return canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data[0];
        }""",
        convert_to_screen(page, x, y),
    )


def count_long_axis_pixels(canvas):
    return canvas.evaluate(
        """(canvas) => {
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            const isMagenta = (index) => Math.min(data[index], data[index + 2]) > data[index + 1] + 40;
            return data.filter((_, index) => index % 4 === 0 && isMagenta(index)).length;
        }"""
    )


def test_page_shows_slices_before_scan_ends(start_review, ct_directory, open_page, monkeypatch):
    may_scan, scan_study = Event(), VersionScanner.scan_study
    monkeypatch.setattr(VersionScanner, "scan_study", lambda *arguments: may_scan.wait(120) and scan_study(*arguments))
    try:
        page = open_page(start_review(ct_directory, wait=False))
        page.keyboard.press("ArrowUp")
        expect(page.locator("#slice-label")).to_have_text("slice 7 · instance 93")
        expect(page.locator("#scan-progress")).to_be_visible()
    finally:
        may_scan.set()
    expect(page.locator(".item").first).to_be_visible()
    expect(page.locator("#slice-label")).to_have_text("slice 7 · instance 93")


def test_page_scrolls_zooms_and_changes_window(start_review, ct_directory, open_page):
    page = open_page(start_review(ct_directory))
    page.get_by_role("button", name="instance 90").first.click()
    expect(page.locator("#slice-label")).to_have_text("slice 10 · instance 90")
    expect(page.locator("#stack .edge")).to_have_text(list("RLAP"))
    expect(page.locator("#planes .top")).to_have_text(["Axial", "Coronal", "Sagittal"])
    expect(page.locator("#measurements li")).to_contain_text([" x ", "mm³", "HU"])
    expect(page.locator(".item .rank")).to_have_text(["1", "2", "C1", "C2"])
    assert count_long_axis_pixels(page.locator("#slice")) > 10
    assert count_long_axis_pixels(page.locator("#planes canvas").first) > 10
    page.keyboard.press("h")
    assert count_long_axis_pixels(page.locator("#slice")) == 0
    assert (read_gray_level(page, 69, 21), read_gray_level(page, 27, 21) < 120) == (255, True)

    page.keyboard.press("ArrowDown")
    expect(page.locator("#slice-label")).to_have_text("slice 9 · instance 91")
    assert read_gray_level(page, 69, 21) < 120
    page.mouse.move(*convert_to_screen(page, 48, 48))
    page.mouse.wheel(0, -100)
    expect(page.locator("#slice-label")).to_have_text("slice 10 · instance 90")

    page.get_by_role("button", name="Bone").click()
    assert read_gray_level(page, 69, 21) == round(255 * 655 / 1800)
    page.mouse.move(*convert_to_screen(page, 48, 48))
    page.mouse.down(button="right")
    page.mouse.move(*convert_to_screen(page, 30, 48))
    page.mouse.up(button="right")
    expect(page.locator("#display")).not_to_contain_text("W 1800")
    page.keyboard.press("w")
    page.keyboard.press("+")
    expect(page.locator("#display")).to_have_text(re.compile(r"W 255 · L 28 · 1\.3"))
    assert read_gray_level(page, 69, 21) == 255  # the zoom is centered on the selected item

    page.locator("#planes canvas").first.hover()
    page.mouse.wheel(0, -100)
    expect(page.locator("#planes .top").first).to_have_text("Axial +1.0")


def test_page_edits_undoes_stages_and_promotes_and_syncs_second_tab(start_review, tmp_path, open_page):
    review = start_review(study := write_series(tmp_path / "<img src=x>&amp;"))
    second_page, page = open_page(review), open_page(review)
    expect(page.locator(".item").first).to_be_visible()
    for key in ("a", "]", "]", "ArrowRight", "r"):  # pressed before the previous edit is saved
        page.keyboard.press(key)
    expect(page.locator(".item .state").filter(has_text="ed")).to_have_text(["Accepted", "Rejected"])

    page.keyboard.press("End")
    expect(page.locator("#slice-label")).to_contain_text("slice 0")
    page.keyboard.press("m")
    page.mouse.move(*convert_to_screen(page, 20, 40))
    page.mouse.down()
    page.mouse.move(*convert_to_screen(page, 24, 40))
    page.mouse.up()
    expect(page.get_by_label("Size")).to_have_value("4")
    page.get_by_label("Name").fill("<b>")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("'<b>'")
    page.get_by_label("Name").fill("Cyst")
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("cyst")
    assert review.load_labels().lesions["cyst"][0][40, 20]
    page.keyboard.press("Control+z")
    expect(page.locator("#title")).to_have_text("bright spot")
    page.get_by_label("I have read the whole study").check()
    expect(second_page.get_by_label("I have read the whole study")).to_be_checked()
    second_page.close()

    page.get_by_role("button", name="Update the bank").click()
    page.get_by_role("button", name="Stage a new version").click()
    expect(page.get_by_role("cell", name=study.name)).to_have_text(str(study), timeout=STAGING_TIMEOUT_MS)
    assert not page.locator("dialog img").count()
    page.get_by_role("button", name="Promote version 2").click()
    expect(page.locator("#staging-state")).to_contain_text("Version 2 is now current")
    assert review.bank.read_state().current == 2
