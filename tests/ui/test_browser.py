"""Tests the pages in headless Chromium, against the Airflow that `make ui` starts.

Screenshots are saved in .sandbox/screenshots.
"""

import re

import httpx
import pytest
from playwright.sync_api import expect

from sandbox.layout import Layout
from tests.support.browser import chromium
from tests.support.jobs import Pods

pytestmark = pytest.mark.slow

MARKUP = "<img src=//example.invalid/x onerror=\"document.title='run'\"></pre></main><script>x</script>"


def log_in(page, ui):
    page.goto(ui.url)
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(ui.password)
    page.locator("button[type=submit]").click()
    expect(page.get_by_role("link", name="Konduktor")).to_be_visible()


def make_connection(page, ui, **fields):
    page.goto(f"{ui.url}/connections")
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    form.get_by_label("Connection ID").fill("konduktor_default")
    form.get_by_role("combobox", name="Connection Type").fill("Konduktor")
    page.get_by_role("option", name="Konduktor").click()
    form.get_by_role("button", name="Extra Fields", exact=True).click()
    for name, value in fields.items():
        form.locator(f"input[name=element_{name}]").fill(value)
    form.get_by_role("button", name="Save").click()
    expect(page.get_by_role("cell", name="konduktor_default")).to_be_visible()


def trigger(page, ui, dag_id, steps):
    page.goto(f"{ui.url}/dags/{dag_id}")
    page.get_by_role("button", name="Trigger Dag").click()
    page.get_by_role("spinbutton", name="steps").fill(steps)
    page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
    page.wait_for_url(re.compile("/runs/"))


def test_a_user_adds_a_connection_runs_a_dag_watches_its_job_and_ends_it(make_ui, kube):
    def screenshot(name):
        page.screenshot(path=Layout().home / "screenshots" / f"{name}.png")

    make_ui.disconnect()
    with chromium() as page:
        log_in(page, make_ui)
        requested, console_errors, frame = [], [], page.frame_locator("iframe")
        page.on("request", lambda request: request.frame.parent_frame and requested.append(request.url))
        page.on("console", lambda message: message.type == "error" and console_errors.append(message))
        grafana = "https://grafana.invalid/d/1?var-job={name}"
        where = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
        make_connection(page, make_ui, grafana_url=grafana, **where)
        trigger(page, make_ui, "first_job", steps="3000")

        page.get_by_role("link", name="Konduktor").click()
        frame.get_by_label("Filter").fill(kube.namespace)
        frame.get_by_label("Filter").press("Enter")
        row = frame.locator("#jobs tr", has_text=kube.namespace)
        expect(row).to_contain_text("Running")
        screenshot("jobs")
        [name] = kube.names("jobsets")
        row.get_by_role("link", name=name).click()
        expect(frame.locator("#log")).to_contain_text("Step 1 of 3000")
        Pods(kube).shell(0, f"cat >/proc/1/fd/1 <<'END'\n{MARKUP}\nEND")
        expect(frame.locator("#log")).to_contain_text(MARKUP)
        expect(frame.locator("#events")).to_contain_text("Started container")
        expect(frame.locator("img, main script")).to_have_count(0)
        expect(frame.locator("html")).not_to_have_class("dark")
        page.evaluate("localStorage.setItem('theme', 'dark')")  # Airflow's own theme switch does this.
        expect(frame.locator("html")).to_have_class("dark")

        frame.get_by_role("link", name="first_job.count").click()
        page.get_by_role("link", name="Details").click()
        expect(page.get_by_role("link", name="Grafana")).to_have_attribute("href", grafana.format(name=name))
        page.goto(make_ui.url + page.locator("a[href*='konduktor-job?']").get_attribute("href"))
        expect(frame.locator("h2")).to_have_text(f"{name} Running")
        screenshot("tab")

        page.get_by_role("button", name="Mark Task Instance as").click()
        page.get_by_role("menuitem", name="Failed").click()
        page.get_by_role("button", name="Confirm").click()
        expect(frame.locator("main")).to_contain_text(f"{name} is gone")
        screenshot("gone")
    kube.wait_until_empty()
    assert [message.text for message in console_errors if "/konduktor/" in message.location["url"]] == []
    assert {url.partition("/konduktor/")[0] for url in requested} == {make_ui.url}


def test_every_route_rejects_a_request_with_no_valid_login(make_ui):
    from airflow_provider_konduktor.ui.app import app

    query = {"name": "a", "dag_id": "first_job", "run_id": "b", "task_id": "count"}
    assert len(app.routes) == 5
    for route in app.routes:
        url = f"{make_ui.url}/konduktor{route.path}"
        assert "</main>" in make_ui.client.get(url, params=query).text
        for headers, status in (
            ({}, 401),
            ({"Cookie": "_token=forged"}, 403),
            ({"Authorization": "Bearer x"}, 403),
        ):
            answer = httpx.get(url, params=query, headers=headers, trust_env=False, timeout=60)
            assert (answer.status_code, list(answer.json())) == (status, ["detail"]), (route.path, headers)
        assert make_ui.client.post(url, params=query).status_code == 405
