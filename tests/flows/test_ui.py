import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.flows.harness import SMALL_SLABS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.mark.browser
def test_a_run_page_shows_the_graph_and_the_artifacts(shell, history):
    shell.run("convert", "source.path=model", "target=megatron_tp2", "target.pp=2", SMALL_SLABS)
    run = history.latest()
    tasks = set(history.states(run))
    names = ("chromium", "chromium-browser", "google-chrome")
    browser_path = next(filter(None, map(shutil.which, names)), None)
    assert browser_path, "this test needs Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        with page.expect_response(lambda reply: "/graph-v2" in reply.url) as graph:
            page.goto(f"{history.url}/v2/runs/flow-run/{run['id']}")
        nodes = [node for _, node in graph.value.json()["nodes"]]
        assert {node["label"] for node in nodes} == tasks
        assert [node["label"] for node in nodes if not node["parents"]] == ["load"]
        expect(page.locator("canvas").first).to_be_visible()
        page.get_by_role("tab", name="Artifacts").click()
        for key in ("summary", "name-mapping", "files", "verification", "ranks", "save-progress"):
            expect(page.get_by_text(key, exact=True).first).to_be_visible()
        mapping = next(a for a in history.of("artifacts", run) if a["key"] == "name-mapping")
        page.goto(f"{history.url}/v2/artifacts/artifact/{mapping['id']}")
        cell = page.get_by_role("cell", name="decoder.layers.N.self_attention.linear_qkv.weight")
        expect(cell).to_have_count(3)
        browser.close()
    assert all(url.startswith((history.url, "data:", "blob:")) for url in requested)


def test_a_second_ui_and_a_taken_port_are_refused(shell, alone, history):
    assert history.url in shell.error("ui")
    assert "Set port=N" in alone.error("ui", f"port={history.url.rpartition(':')[2]}")
