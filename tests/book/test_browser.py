"""The built book, opened from disk in Chromium with the network blocked."""

import os
import shutil
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlparse
from urllib.request import url2pathname

import pytest
import yaml
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.book
ROOT = Path(__file__).parents[2]
CONTENTS = yaml.safe_load((ROOT / "_toc.yml").read_text())
PAGES = [CONTENTS["root"], *(c["file"] for part in CONTENTS["parts"] for c in part["chapters"])]
SLIDERS = {"01_idea": 1, "02_comparison": 3, "04_four_rooms": 1, "05_exploration": 1}
SLIDERS |= {"15_new_classes": 1}


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium, or set CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("name", [*PAGES, "search"])
def test_page(browser, site, name):
    path, problems = site / f"{name}.html", []
    assert path.stat().st_size < 3e6
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.route(lambda url: not url.startswith(("file:", "data:")), lambda route: route.abort())
    page.on("requestfailed", lambda request: problems.append(request.url))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda note: note.type == "error" and problems.append(note.text))
    page.goto(path.as_uri())
    page.evaluate("window.MathJax?.startup?.promise")

    assert page.locator(".math:not(:has(mjx-container)), mjx-merror").count() == 0
    prose = " ".join(page.locator("article :is(p, td)").all_inner_texts())
    assert "$" not in prose
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for formula in page.locator("div.math").all():
        assert formula.evaluate("box => box.scrollWidth <= box.clientWidth + 1")
    for image in page.locator("article img").all():
        assert len(image.get_attribute("alt")) > 20
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)")

    for link in set(page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)")):
        address, fragment = urldefrag(link)
        if address.startswith("file:"):
            target = Path(url2pathname(urlparse(address).path)).read_bytes()
            assert not fragment or f'id="{unquote(fragment)}"'.encode() in target, link

    sliders = page.locator(".explorer input").all()
    assert len(sliders) == SLIDERS.get(Path(name).name, 0)
    for slider in sliders:
        picture = slider.locator("xpath=ancestor::div[@class='explorer']/img")
        before = picture.get_attribute("src")
        there, back = ["ArrowRight", "ArrowLeft"][:: 1 if slider.input_value() == "0" else -1]
        slider.press(there)
        assert picture.get_attribute("src") != before
        slider.press(back)  # At a weight of 0, the other sliders rightly do nothing.
        assert picture.get_attribute("src") == before
    for picture in page.locator("article :is(figure, .explorer) img").all()[:1]:
        picture.click()
        assert picture.bounding_box()["width"] > 700
    page.close()
    assert not problems


def test_the_reference_has_a_contents_list_on_a_phone(browser, site):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((site / "book/api.html").as_uri())
    text = page.locator("article").inner_text()
    assert "<factory>" not in text and "noise_std_" in text
    page.locator(".bd-header-article .secondary-toggle").click()
    page.get_by_role("link", name="Exploration", exact=True).locator("visible=true").click()
    assert page.url.endswith("#exploration")
    page.close()
