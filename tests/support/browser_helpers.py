"""Reading and working the HTML report in a `Browser`."""

import json

from support.helpers import MS


def cells(page, selector):
    """Return the texts of the cells of each table row under a CSS selector."""
    texts = "[...row.cells].map((cell) => cell.textContent)"
    return page(f"[...document.querySelectorAll('{selector} tr')].map((row) => {texts})")


def column(page, title):
    """Return the texts in a column of the table of rows. Names are without their places."""
    if title == "Name":
        return page("[...byId('table-rows').querySelectorAll('.title')].map((x) => x.textContent)")
    (titles,) = cells(page, "#table thead")
    return [row[titles.index(title)] for row in cells(page, "#table-rows")]


def text(page, name):
    return page(f"byId('{name}').innerText")


def window_ms(page):
    return page("[view.from / 1e6, view.to / 1e6]")


def point(page, ms, lane):
    """Return the window coordinates of a time in a lane."""
    box = "view.canvas.getBoundingClientRect()"
    y = f"view.lanes.lanes[{lane}].y + 10"
    return page(f"[{box}.left + view.scale.x({ms * MS}), {box}.top + {y}]")


def pixel(page, ms, lane):
    """Return the RGBA colour of the timeline at a time in a lane."""
    position = f"view.scale.x({ms * MS}), view.lanes.lanes[{lane}].y + 1"
    return page(f"[...view.canvas.getContext('2d').getImageData({position}, 1, 1).data]")


def press_button(page, label):
    buttons = "[...document.querySelectorAll('button')]"
    page(f"{buttons}.find((button) => button.textContent === {json.dumps(label)}).focus()")
    page.press("Enter")
