"""The manual's links, its tables of results, and the request that it spells out."""

import json
import re
import socket
from collections import Counter

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def message_parts(block):
    """The head, the JSON and the binary tail of a message as docs/ops.md prints it."""
    head, body = block.split("\n\n")
    text, tail = body.replace("\n", "").removesuffix(">").split("<")
    return head.replace("\n", "\r\n").encode() + b"\r\n\r\n", text.encode(), bytes.fromhex(tail)


def test_the_binary_request_gets_the_reply_that_is_printed(client):
    request, reply = re.findall(r"```http\n(.*?)```", (ROOT / "docs" / "ops.md").read_text(), re.DOTALL)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(client.address.removeprefix("unix:"))
        connection.sendall(b"".join(message_parts(request)))
        connection.shutdown(socket.SHUT_WR)
        head, body = connection.makefile("rb").read().split(b"\r\n\r\n", 1)
    json_bytes = int(re.search(rb"Inference-Header-Content-Length: (\d+)", head)[1])
    _, text, tail = message_parts(reply)
    assert head.startswith(b"HTTP/1.1 200 OK") and body[json_bytes:] == tail
    assert json.loads(body[:json_bytes])["outputs"] == json.loads(text.replace("…".encode(), b""))["outputs"]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert len(PAGES) > 10 and not broken


def test_each_table_of_results_stands_once():
    shown = Counter(
        name for page in PAGES for name in re.findall(r"<!-- results: (\S+) -->", page.read_text())
    )
    files = [json.loads(file.read_text()) for file in (ROOT / "bench" / "results").glob("*.json")]
    recorded = {result["table"] for file in files for result in file.get("results", ())}
    assert recorded and {name: shown[name] for name in recorded} == dict.fromkeys(recorded, 1)
