"""Takes a picture of each of the console's `pages`, in each of the `looks`: a width, a height and a theme."""

import json
import sys

from playwright.sync_api import sync_playwright

given = json.loads(sys.argv[1])
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=given["chromium"])
    for width, height, theme in given["looks"]:
        page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=theme, locale="en-GB")
        page.goto(given["url"])
        page.get_by_label("Token").fill(given["token"])
        page.keyboard.press("Enter")
        for name in given["pages"]:
            page.get_by_role("navigation").get_by_role("link", name=name).click()
            page.get_by_role("heading", name=name, level=1).wait_for()
            page.get_by_role("progressbar").wait_for(state="detached")
            page.screenshot(path=f"{given['directory']}/{name}-{width}-{theme}.png")
        page.close()
print("done")
