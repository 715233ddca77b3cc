"""`hfgen demo` as a process of its own, used from real Chromium."""

import io
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from PIL import Image

from hfgen.cli import main
from support import forks, runs

pytest.importorskip("gradio")
playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
MARKUP = "<img src=x onerror=alert(1)>"
AGAINST_PRIVACY = {"GRADIO_SERVER_NAME": "127.0.0.2", "GRADIO_MCP_SERVER": "true"}


def start(model, scratch):
    command = [sys.executable, "-m", "hfgen", "demo", model, "--port", str(forks.free_port())]
    environment = os.environ | AGAINST_PRIVACY | {"TMPDIR": str(scratch)}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    return process, process.stdout.readline().strip()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    names = [MARKUP, *"BCDEFGHIJ"]
    model = str(runs.train(run__dir=str(tmp_path_factory.mktemp("model")), data__classes=names))
    scratch = tmp_path_factory.mktemp("scratch")
    process, url = start(model, scratch)
    yield model, process, url
    process.terminate()
    process.communicate(timeout=60)
    assert not list(scratch.glob("hfgen-demo-*")), "The uploads were left behind."


@pytest.fixture
def tab(served):
    url, strays = served[2], []
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 1280, "height": 1200})
        tab.route(
            lambda target: not target.startswith(url), lambda route: (strays.append(route.request.url), route.abort())
        )
        tab.on("dialog", lambda dialog: (strays.append(dialog.message), dialog.dismiss()))
        playwright.expect.set_options(timeout=60_000)
        tab.set_default_timeout(60_000)
        tab.goto(url)
        yield tab
    assert not strays


def generate(tab, count):
    tab.get_by_label("number input for Images").fill(str(count))
    tab.get_by_role("button", name="Generate").click()
    playwright.expect(shown := tab.locator("#samples img")).to_have_count(count)
    files = [tab.request.get(image.get_attribute("src")).body() for image in shown.all()]
    return np.stack([Image.open(io.BytesIO(file)) for file in files])


def upload(tab, path):
    tab.locator("#file input[type=file]").set_input_files(path)


def test_the_page_shows_the_samples_of_the_command_line_and_names_as_text(served, tab):
    tab.get_by_label("Classes").click()
    tab.get_by_role("option", name=MARKUP).click()
    tab.get_by_label("Seed").fill("7")
    main(["sample", served[0], "--out", "out.npz", "--num", "3", "--classes", "0", "--seed", "7"])
    assert np.array_equal(generate(tab, 3), np.load("out.npz")["images"][..., 0])
    playwright.expect(tab.locator("#samples").get_by_text(MARKUP)).to_have_count(3)


def test_only_what_is_painted_over_changes(tab):
    Image.new("L", (4032, 3024), 100).save("photo.jpg")
    tab.get_by_role("button", name="Edit an image").click()
    upload(tab, "photo.jpg")
    views = (Image.open(io.BytesIO(tab.locator("#canvas").screenshot())).convert("L") for _ in range(100))
    assert any(view.getpixel((view.width // 2, view.height // 2)) == 100 for view in views)
    tab.get_by_role("button", name="Brush", exact=True).click()
    canvas = tab.locator("#canvas canvas").last.bounding_box()
    x, y = canvas["x"] + canvas["width"] / 2, canvas["y"] + canvas["height"] / 2
    tab.mouse.move(x + 40, y + 50)  # right of the centre, and below it
    tab.mouse.down()
    for right, down in ((90, 50), (90, 80), (40, 80)):
        tab.mouse.move(x + right, y + down)
    tab.mouse.up()
    changed = generate(tab, 1)[0] != 100
    assert changed[4:, 4:].any() and not changed[:3].any() and not changed[:, :3].any()


def test_mistakes_are_messages_and_the_page_goes_on(tab):
    tab.get_by_label("Seed").fill("")
    tab.get_by_role("button", name="Generate").click()
    playwright.expect(tab.get_by_text("A box is empty")).to_be_visible()
    tab.get_by_label("Seed").fill("0")
    assert len(generate(tab, 2)) == 2
    for size, message in ((26 * 2**20, "exceed the maximum"), (10, "Cannot read zeros.png")):
        tab.reload()
        tab.get_by_role("button", name="Edit an image").click()
        Path("zeros.png").write_bytes(bytes(size))
        upload(tab, "zeros.png")
        playwright.expect(tab.get_by_text(message).first).to_be_visible()


def test_only_this_machine_is_served(served, capsys):
    model, process, url = served
    port = urlsplit(url).port
    listening = {tuple(link.laddr) for link in psutil.Process(process.pid).net_connections() if link.status == "LISTEN"}
    assert listening == {("127.0.0.1", port)}
    for request, status in (
        (urllib.request.Request(url, headers={"Host": "another.example"}), 400),
        (f"{url}gradio_api/file={model}/config.yaml", 403),
    ):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request)
        assert refusal.value.code == status
    second = forks.Launch(1, "hfgen", "demo", model, "--port", port)
    assert second.wait() == [2] and "Choose another with --port" in second.printed
