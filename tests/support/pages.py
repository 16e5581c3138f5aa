"""Reading the dashboard's pages without a browser."""

import re
from html.parser import HTMLParser


class Forms(HTMLParser):
    """The buttons of a page. Each has its attributes, its `label` and its `form`."""

    def __init__(self, text):
        super().__init__()
        self.buttons, self._form, self._button = [], None, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "form":
            self._form = attributes | {"inputs": []}
        elif tag == "input" and self._form:
            self._form["inputs"].append(attributes)
        elif tag == "button":
            self._button = attributes | {"form": self._form}

    def handle_data(self, text):
        if button := self._button:
            self.buttons.append(button | {"label": button.get("aria-label", text.strip())})
            self._button = None


def words(response):
    return " ".join(re.sub(r"<[^>]*>", " ", response.text).split())


def listed(response):
    return [int(number) for number in re.findall(r">#(\d+)</a>", response.text)]
