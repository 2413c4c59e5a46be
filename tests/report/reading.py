"""Reading a page back with the standard library's parsers."""

import base64
import hashlib
import io
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from tests.support.cli import PROJECT

HOSTILE = [
    "$x$",
    r"$\frac{$",
    "_hidden",
    "</svg><script>alert(1)</script><!--<script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7 * 7 }} &amp;",
    "策略 سياسة नीति 🤖",
    "long-" * 60,
]
_TAGS = "html head meta title link style body h1 h2 h3 h4 p b bdi span div dl dt dd section figure figcaption"
_TAGS += " img table thead tbody tr th td button select option input svg path script"
_VOID = ("meta", "link", "img", "input")
_PLAYER = PROJECT / "rollbeam/report/pages/templates/player.js"
_SVG = "{http://www.w3.org/2000/svg}"


class Page(HTMLParser):
    """Parsing fails on anything but the player that could run or fetch, and on tags that do not nest."""

    def __init__(self, html):
        super().__init__()
        self._open = [ElementTree.Element("page")]
        self.feed(html.decode() if isinstance(html, bytes) else html)
        (self.root,) = self._open
        body = self.root.find(".//body")
        scripts = list(self.root.iter("script"))
        for script in scripts:
            body.remove(script)
        self.text = words(body)
        policy = self.root.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
        assert policy.startswith("default-src 'none';")
        if scripts:
            data, code = scripts
            assert data.get("type") == "application/json" and not set("<>&") & set(data.text)
            assert code.text == _PLAYER.read_text().rstrip()
            digest = base64.b64encode(hashlib.sha256(code.text.encode()).digest()).decode()
            assert f"script-src 'sha256-{digest}';" in policy
            self.tracks = json.loads(data.text)
        else:
            assert "script" not in policy
        assert not re.search(r"url\(|@import", self.root.find(".//style").text)
        for image in self.root.iter("img"):
            if image.get("src").startswith("data:image/svg"):
                assert not {f"{_SVG}script", f"{_SVG}image"} & {each.tag for each in svg(image).iter()}

    def handle_starttag(self, tag, attributes):
        assert tag in _TAGS.split()
        for name, value in attributes:
            assert not name.startswith("on") and (name not in ("src", "href") or value.startswith("data:"))
        element = ElementTree.SubElement(self._open[-1], tag, dict(attributes))
        if tag not in _VOID:
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        parent = self._open[-1]
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + data
        else:
            parent.text = (parent.text or "") + data

    def section(self, heading):
        """What lies between that second-level heading and the next."""
        found, inside = ElementTree.Element("section"), False
        for element in self.root.find(".//body"):
            if element.tag == "h2":
                inside = words(element) == heading
            elif inside:
                found.append(element)
        assert len(found), heading
        return found

    @property
    def listed(self):
        return rows(self.root.find(".//table[@id='episodes']"))

    def curves(self, track=0):
        names = map(words, self.root.iterfind(".//div[@class='label']/bdi"))
        return dict(zip(names, self.tracks[track]["curves"], strict=True))

    def figure(self, title):
        (found,) = [each for each in self.root.iterfind(".//figure[h3]") if words(each.find("h3")) == title]
        return found


def words(element):
    return " ".join("".join(element.itertext()).split())


def rows(element):
    return [[words(cell) for cell in row] for row in element.iterfind(".//tr[td]")]


def _content(uri):
    return base64.b64decode(uri.partition(",")[2])


def svg(image):
    return ElementTree.fromstring(_content(image.get("src")))


def chart_words(image):
    return [words(text) for text in svg(image).iter(f"{_SVG}text")]


def pixels(uri):
    return np.asarray(Image.open(io.BytesIO(_content(uri))))
