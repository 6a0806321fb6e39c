import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.flows.harness import SMALL_SLABS, eventually
from tests.flows.test_batches import write_batch

STICKS_OUT = "e => e.getBoundingClientRect().right > e.closest('ul').getBoundingClientRect().right"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def browsing(history):
    names = ("chromium", "chromium-browser", "google-chrome")
    browser_path = next(filter(None, map(shutil.which, names)), None)
    assert browser_path, "this test needs Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        yield page
        browser.close()
    assert all(url.startswith((history.url, "data:", "blob:")) for url in requested)


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=f"{folder}/{name}.png")


@pytest.mark.browser
def test_a_run_page_shows_the_graph_and_the_artifacts(shell, history):
    shell.run("convert", "source.path=model", "target=megatron_tp2", "target.pp=2", SMALL_SLABS)
    run = history.latest()
    tasks = set(history.states(run))
    with browsing(history) as page:
        with page.expect_response(lambda reply: "/graph-v2" in reply.url) as graph:
            page.goto(f"{history.url}/v2/runs/flow-run/{run['id']}")
        nodes = [node for _, node in graph.value.json()["nodes"]]
        assert {node["label"] for node in nodes} == tasks
        assert [node["label"] for node in nodes if not node["parents"]] == ["load"]
        expect(page.locator("canvas").first).to_be_visible()
        photograph(page, "run")
        page.get_by_role("tab", name="Artifacts").click()
        for key in ("summary", "name-mapping", "files", "verification", "ranks", "save-progress"):
            expect(page.get_by_text(key, exact=True).first).to_be_visible()
        ids = {artifact["key"]: artifact["id"] for artifact in history.of("artifacts", run)}
        for key in ("summary", "files", "name-mapping"):
            page.goto(f"{history.url}/v2/artifacts/artifact/{ids[key]}")
            expect(page.locator("li code").first).to_be_visible()
            photograph(page, key)
            assert not any(
                each.evaluate(STICKS_OUT)
                for each in page.locator("li pre, li :not(pre) > code, li > code").all()
            )
        expect(
            page.locator("li code", has_text="decoder.layers.N.self_attention.linear_qkv.weight")
        ).to_have_count(3)
        page.goto(f"{history.url}/v2/artifacts/artifact/{ids['ranks']}")
        expect(picture := page.locator("img[src^='data:image/svg']")).to_be_visible()
        photograph(page, "ranks")
        # The page draws the picture anew as it loads, and the one that it drops has no width.
        scale = eventually(lambda: picture.evaluate("e => e.clientWidth / e.naturalWidth"), 60)
        assert scale > 0.9
        assert "base64" not in page.locator("body").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


@pytest.mark.browser
def test_the_list_shows_each_verdict_and_a_failed_run_its_reason(shell, history):
    for keys in ("output.path=a", "output.path=a", "verify=none"):
        shell.run("convert", "source.path=model", keys)
    shell.error("convert", "source.path=model", "target=megatron", "target.tp=7")
    with browsing(history) as page:
        page.goto(f"{history.url}/v2/runs")
        for verdict in ("Verified", "Up to date", "Unverified", "Failed", "verdict:unverified"):
            expect(page.get_by_text(verdict, exact=True).first).to_be_visible()
        photograph(page, "list")
        page.get_by_role("link", name="model to megatron_tp7").click()
        expect(page.get_by_text("Valid sizes: 1, 2, 4.").first).to_be_visible()
        photograph(page, "failed")


@pytest.mark.browser
def test_the_run_form_takes_a_job_as_the_manual_writes_it(alone):
    batch = write_batch(alone, "jobs: [{source.path: model, target: meta}]")
    alone.env["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    with alone.serving("schedule", *batch) as history, browsing(history) as page:
        (deployment,) = eventually(lambda: history.ask("deployments"))
        page.goto(f"{history.url}/v2/deployments/deployment/{deployment['id']}/run")
        editor = page.locator(".cm-content", has_text="source.path").first
        expect(editor).to_be_visible()
        photograph(page, "form")
        assert len(editor.inner_text().splitlines()) <= 4
        # The editor's own select-all: `fill` can lose its selection, and then keeps the old text.
        editor.press("ControlOrMeta+a")
        page.keyboard.insert_text(
            json.dumps({"source.path": "model", "target.tp": 2, "target": "meta"})
        )
        page.get_by_role("button", name="Submit").click()
        eventually((alone.folder / "outputs/model/meta_tp2/consolidated.01.pth").exists)


def test_a_second_ui_and_a_taken_port_are_refused(shell, alone, history):
    assert history.url in shell.error("ui")
    assert "Set port=N" in alone.error("ui", f"port={history.url.rpartition(':')[2]}")
