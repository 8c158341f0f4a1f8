"""An operator, and then a tenant, use the console. It runs where only the server can be reached."""

import json
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

given = json.loads(sys.argv[1])
runaway = given["runaway"]
expect.set_options(timeout=45_000)
requested, complaints = [], []


def note_error(line):
    """A breach of the content security policy is one. The visit makes some requests fail on purpose."""
    if line.type == "error" and "Failed to load resource" not in line.text:
        complaints.append(line.text)


def open_console(browser, **options):
    page = browser.new_page(**options)
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", note_error)
    page.goto(given["url"])
    return page


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def go_to(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page.get_by_role("progressbar")).to_have_count(0)


def picture(page, name):
    page.screenshot(path=f"{given['directory']}/{name}.png")


def find_and_stop_the_runaway(page):
    go_to(page, "Sandboxes")
    expect(page.get_by_text("200 sandboxes")).to_be_visible()
    first = page.locator("tbody tr").first
    expect(first).to_contain_text(runaway)
    page.keyboard.press("/")
    page.keyboard.type("no such thing")
    expect(page.get_by_text("No sandbox matches")).to_be_visible()
    page.get_by_role("searchbox").fill("globex onerror")
    expect(page.get_by_text("1 of 200 sandboxes")).to_be_visible()
    expect(first).to_contain_text(given["markup"])
    first.get_by_role("button", name=runaway, exact=True).click()
    expect(page.get_by_role("dialog").get_by_role("img", name="Processor")).to_be_visible()
    picture(page, "details")
    page.keyboard.press("Escape")

    # The first button of the question is the harmless one.
    first.get_by_role("button", name=f"Stop {runaway}").press("Enter")
    picture(page, "question")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert not [url for url in requested if url.endswith("/stop")]
    first.get_by_role("button", name=f"Stop {runaway}").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(first).to_contain_text("idle")


def look_at_the_rest(page):
    go_to(page, "Denials")
    expect(page.get_by_text("files.example.net").first).to_be_visible()
    expect(page.get_by_text("<img src=x").first).to_be_visible()
    go_to(page, "Usage")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export as CSV").click()
    assert runaway in Path(download.value.path()).read_text()

    go_to(page, "Tenants")
    page.get_by_role("button", name="Limits acme").click()
    page.get_by_label("tenant_snapshots").fill("3")
    picture(page, "limits")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Saved the limits of acme.")).to_be_visible()

    page.context.set_offline(True)
    go_to(page, "Overview")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    picture(page, "offline")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_text("of 200 sandboxes")).to_be_visible()


def be_a_tenant_on_a_phone(page):
    sign_in(page, given["tenant"])
    expect(page.get_by_text("of 15 sandboxes")).to_be_visible()
    expect(page.get_by_text("Nothing is running")).to_be_visible()
    expect(page.get_by_role("link", name="Orphans")).to_have_count(0)
    for name in ("Sandboxes", "Tenants", "Usage", "Denials", "Failures", "Overview"):
        go_to(page, name)
        text = page.locator("body").inner_text()
        assert not [word for word in ("acme", "globex", "example.net", runaway) if word in text], name
        assert page.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth"), name
    picture(page, "tenant")
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=given["chromium"])
    page = open_console(browser, viewport={"width": 1360, "height": 860})
    sign_in(page, "sbx_wrong")
    expect(page.get_by_text("That token is unknown or revoked.")).to_be_visible()
    picture(page, "sign-in")
    sign_in(page, given["admin"])
    find_and_stop_the_runaway(page)
    look_at_the_rest(page)
    be_a_tenant_on_a_phone(open_console(browser, viewport={"width": 360, "height": 760}, color_scheme="dark"))

origin = given["url"].removesuffix("console")
assert not [url for url in requested if not url.startswith(origin) or url.endswith("/x") or "sbx_" in url], requested
assert not complaints, complaints
print("done")
