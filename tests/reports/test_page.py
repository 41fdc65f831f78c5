"""The HTML reports in headless Chromium."""

import os
import shutil
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from playwright.sync_api import expect, sync_playwright

from anchordet import run
from anchordet.analysis.dataset_statistics import compute_dataset_statistics
from anchordet.reports import cards, error_examples
from anchordet.reports.dataset import write_dataset_report
from tests.helpers import compose_config, make_voc_xml, write_file, write_image
from tests.reports.helpers import LONG_NAME, MARKUP_NAME, run_evaluate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Open a page in a phone viewport. It must fit, request no other file, log no error, and escape names."""
    page = browser.new_page(viewport={"width": 360, "height": 700})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or errors.append(request.url))

    def load_page(path):
        page.goto(Path(path).resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert MARKUP_NAME in page.text_content("body")
        assert not page.locator("[onerror]").count()
        return page

    yield load_page
    page.close()
    assert not errors


def get_captions(page):
    return sorted(page.locator("#examples figure:visible figcaption b").all_text_contents())


def get_matrix(page):
    return [int(text.strip() or 0) for text in page.locator(".matrix td").all_text_contents()]


def test_matrix_cells_classes_and_error_kinds_filter_examples(dataset, open_page):
    scores = run_evaluate()
    page = open_page("out/report.html")
    for expected in (f"{scores['map']:.3f}", "results", str(Path("data").resolve()), "IoU 0.5"):
        assert expected in page.text_content("body")
    assert get_matrix(page) == [1, 1, 1, 0, 2, 1, 0, 1, 0]
    confused = f"{MARKUP_NAME} predicted as dog 0.75"
    low_score = "false negative dog (low score: dog 0.20)"
    missed = f"false negative {MARKUP_NAME}"
    assert get_captions(page) == [confused, missed, low_score, "false positive dog 0.70 (background)"]
    page.locator(".matrix td").nth(1).click()
    assert get_captions(page) == [confused]
    expect(page.locator("#examples figure:visible")).to_be_in_viewport()
    page.locator(".matrix td").nth(4).click()
    assert get_captions(page) == ["true positive dog 0.80", "true positive dog 0.90"]
    page.locator("#errors").get_by_role("button", name="low score").click()
    assert get_captions(page) == [low_score]
    page.locator("#classes").get_by_role("button", name=MARKUP_NAME).click()
    assert get_captions(page) == [confused, missed]


def test_slider_updates_counts_examples_and_overlays(dataset, open_page):
    best = run_evaluate()["best_f1"]
    page = open_page("out/report.html")
    assert page.text_content("#F1") == f"{best['f1']:.3f}"
    boxes = page.locator("#worst .overlay:visible").count()
    page.locator("#threshold").fill("10")
    assert get_matrix(page) == [1, 1, 1, 0, 3, 0, 5, 1, 0]
    assert (page.text_content("#precision"), page.text_content("#recall")) == (f"{4 / 11:.3f}", f"{4 / 6:.3f}")
    assert get_captions(page).count(f"false positive {MARKUP_NAME} 0.30 (background)") == 5
    assert page.locator("#worst .overlay:visible").count() == boxes + 5
    page.get_by_role("button", name="reset").click()
    expect(page.locator("#F1")).to_have_text(f"{best['f1']:.3f}")


def test_enlarged_image_keeps_overlay_positions(dataset, open_page):
    run_evaluate()
    page = open_page("out/report.html")
    page.set_viewport_size({"width": 1200, "height": 800})
    (thumbnail := page.locator("#worst .image").first).click()
    enlarged = page.locator("dialog .image")
    caption = page.text_content("dialog figcaption")
    image_box = enlarged.bounding_box()
    assert image_box["width"] > 2 * thumbnail.bounding_box()["width"]
    assert enlarged.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 160
    box = enlarged.locator(".overlay:visible", has_text="dog 0.75").bounding_box()
    scale = 160 / image_box["width"]
    assert [(box["x"] - image_box["x"]) * scale, box["width"] * scale] == pytest.approx([100, 30], abs=0.5)
    enlarged.click()
    assert enlarged.bounding_box()["width"] > 2 * image_box["width"]
    page.uncheck("#boxes")
    assert not enlarged.locator(".overlay:visible").count()
    page.keyboard.press("ArrowRight")
    assert page.text_content("dialog figcaption") != caption
    page.keyboard.press("Escape")
    expect(enlarged).to_be_hidden()


def test_examples_over_byte_limit_show_image_id(dataset, open_page, monkeypatch):
    monkeypatch.setattr(cards, "MAX_IMAGE_BYTES", 9000)
    run_evaluate()
    page = open_page("out/report.html")
    assert 0 < sum(page.locator("img").evaluate_all("images => images.map(image => image.src.length)")) <= 9000
    assert LONG_NAME in page.inner_text("#examples")


def test_comparison_links_to_each_report(dataset, open_page):
    shutil.copytree("results", LONG_NAME)
    write_file(f"{LONG_NAME}/dog.txt", "")
    second = run_evaluate(detections=["results", LONG_NAME])["models"][1]
    page = open_page("out/report.html")
    assert f"{second['gains']['map']['value']:+.3f}" in page.text_content("#map")
    assert "too few images to tell" in page.text_content("#map")
    assert page.locator("#map td:first-child").all_text_contents() == ["results", LONG_NAME]
    assert page.inner_text("#verdict").startswith("No verdict")
    page.get_by_role("link").last.click()
    expect(page).to_have_title(f"anchordet: evaluation of {LONG_NAME}")


def test_check_report_lists_problems_and_label_issues(shapes, trained, open_page):
    shutil.copytree(shapes, "data")
    write_file("data/Annotations/train_0003.xml", "<annotation>")
    write_file("data/Annotations/train_0004.xml", make_voc_xml(size=None))
    write_file("data/Annotations/train_0005.xml", make_voc_xml((escape(MARKUP_NAME), 1, 1, 9, 9), size=None))
    issues = run("check", "data.root=data", ckpt=trained["ckpt"], output_dir="out")["suspects"]
    page = open_page("out/report.html")
    assert "train_0003.xml" in page.text_content("body")
    assert trained["ckpt"] in page.text_content("body")
    page.locator("[data-filter=missing]").click()
    assert len(get_captions(page)) == sum(issue["cause"] == "missing" for issue in issues) > 0
    page.locator("#examples .image:visible").first.click()
    missing = next(issue for issue in issues if issue["cause"] == "missing")
    assert missing["file"] in page.inner_text("dialog")
    assert f"xmin={missing['box'][0] + 1:.0f} " in page.inner_text("dialog")
    assert "Trust in this model" in page.inner_text("#reliability")


def test_enlarged_label_issue_shows_position_and_label_entry(dataset, open_page):
    summary, records, _ = compute_dataset_statistics(compose_config("data.root=data").data)
    record = next(record for record in records if record.id == LONG_NAME)
    issue = {"image": record.image, "box": [100, 0, 130, 30], "cause": "spurious", "label": MARKUP_NAME}
    scores = {"precision": 0.1, "recall": 0.2, "f1": 0.13}
    reliability = scores | {"level": "low", "images": 3, "trained_on": 0, "classes": {MARKUP_NAME: scores}}
    summary |= {"ckpt": "weak.ckpt", "coverage": None, "reliability": reliability}
    summary["suspects"] = [issue | {"suggested_label": None, "suggested_box": None}]
    write_dataset_report(Path("report.html"), summary, records)
    page = open_page("report.html")
    assert "the model's own errors" in page.inner_text("#reliability")
    page.locator("#examples .image").click()
    assert "line 4: xmin=101 ymin=1 xmax=130 ymax=30" in page.inner_text("dialog")
    image = page.locator("dialog .overview img")
    locator = page.locator("dialog .locator").bounding_box()
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 160
    overview = image.bounding_box()
    scale = 160 / overview["width"]
    assert [(locator["x"] - overview["x"]) * scale, locator["width"] * scale] == pytest.approx([100, 30], abs=0.5)


def test_slider_updates_captions_and_undefined_precision(dataset, open_page):
    run_evaluate()
    page = open_page("out/report.html")
    page.locator("#threshold").press("End")
    assert page.text_content("#precision") == "no detections"
    assert page.locator("#worst figcaption b").all_text_contents() == ["0 FP, 2 FN at 1.000"] * 3
    page.locator("#threshold").fill("10")
    assert "6 FP, 1 FN at 0.100" in page.locator("#worst figcaption b").all_text_contents()


def test_every_count_has_an_example_at_every_threshold(dataset, open_page, monkeypatch):
    monkeypatch.setattr(error_examples, "MAX_EXAMPLES", 1)
    run_evaluate()
    without_example = open_page("out/report.html").evaluate("""() => {
        const failures = [], slider = document.querySelector("#threshold");
        for (let step = 0; step <= slider.max; step += 4) {
            slider.value = step;
            slider.dispatchEvent(new Event("input"));
            for (const link of document.querySelectorAll(".matrix td:not(.empty) button")) {
                link.click();
                if (!document.querySelector("#examples figure:not([hidden]) img")) failures.push([step, link.title]);
            }
        }
        return failures;
    }""")
    assert without_example == []


def test_keyboard_opens_dialog_and_back_closes_it(dataset, open_page):
    run_evaluate()
    page = open_page("out/report.html")
    page.locator("#classes").get_by_role("button", name="dog").press("Enter")
    page.keyboard.press("Tab")
    first_image = page.locator("#examples .image:visible").first
    for close in (page.go_back, lambda: page.keyboard.press("Escape"), page.go_back):
        expect(first_image).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("dialog")).to_be_visible()
        close()
        expect(page.locator("dialog")).to_be_hidden()
        wait_until_true(page, "history.state === null")
    page.go_back()  # no entry of the dialog remains
    assert page.url == "about:blank"


def wait_until_true(page, expression):
    """The page's Content-Security-Policy rules out `wait_for_function`."""
    page.evaluate(f"async () => {{ while (!({expression})) await new Promise(requestAnimationFrame) }}")


@pytest.mark.parametrize("size", [(1366, 650), (360, 700)])
def test_dialog_paths_are_visible_and_selectable(size, dataset, open_page):
    run_evaluate()
    page = open_page("out/report.html")
    page.set_viewport_size({"width": size[0], "height": size[1]})
    for section in ("#worst", "#examples"):
        page.locator(f"{section} .image:visible").first.click()
        for part in ("dl", ".image"):
            expect(page.locator(f"dialog {part}")).to_be_in_viewport(ratio=0.99)
        if section == "#examples":
            expect(page.locator("dialog .overview")).to_be_in_viewport(ratio=0.99)
        path = page.locator("dialog dd").first.bounding_box()
        page.mouse.move(path["x"] + 1, path["y"] + 8)
        page.mouse.down()
        page.mouse.move(size[0] - 1, path["y"] + path["height"] - 8, steps=3)  # ends on the backdrop
        page.mouse.up()
        assert "/" in page.evaluate("getSelection().toString()")
        expect(page.locator("dialog")).to_be_visible()
        page.mouse.click(1, 1)
        expect(page.locator("dialog")).to_be_hidden()
        wait_until_true(page, "history.state === null")


def test_phone_viewport_shows_remedies_and_background_column_with_unusual_names(open_page):
    names = [MARKUP_NAME, "猫" * 70, "a\x9b31m\u202eb", *(f"class{index}" for index in range(15))]
    write_image("data/val/a.jpg")
    write_file("data/val/a.xml", make_voc_xml(*((escape(name), 1, 1, 30, 30) for name in names)))
    write_file("results/class0.txt", "a 0.9 1 1 30 30")
    run_evaluate()
    page = open_page("out/report.html")
    assert r"a\x9b31m\u202eb" in page.inner_text("#classes")
    assert not {"\x9b", "\u202e"} & set(page.content())
    for cell in (page.locator("td.remedy").first, page.locator(".matrix tbody tr").first.locator("td").last):
        cell.evaluate("cell => scrollBy(0, cell.getBoundingClientRect().top - 300)")  # vertically only
        expect(cell).to_be_in_viewport(ratio=0.99)
