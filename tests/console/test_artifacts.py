"""Artifacts, over real HTTP."""

import base64

from tests.console.support import W
from tests.support.console import now


def test_artifacts_merge_clash_and_revert(console):
    api, bob = console.client(), console.store.workspace("launch", actor="bob")

    def write(text, base, **headers):
        body = {"text": text, "base": base}
        return api.put("/api/artifacts/a/b.md", params=W, json=body, headers=headers).json()

    write("1\n2\n3\n4\n5\n", None)
    now(bob.write("a/b.md", "one\n2\n3\n4\nfive\n", base=1))
    clash = write("uno\n2\ntres\n4\n5\n", 1)
    assert (clash["code"], clash["current"], clash["actors"]) == ("version_conflict", 2, ["bob"])
    assert "".join(each["yours"] for each in clash["passages"]) == "uno\n2\ntres\n4\nfive\n"
    assert "".join(each["theirs"] for each in clash["passages"]) == "one\n2\ntres\n4\nfive\n"
    merged = write("1\n2\ntres\n4\n5\n", 1, **{"Idempotency-Key": "k"})
    assert (merged["version"], merged["actor"], merged["merged"]) == (3, "alice", True)
    assert write("1\n2\ntres\n4\n5\n", 1, **{"Idempotency-Key": "k"}) == merged
    assert write("again", 1, **{"Idempotency-Key": "k"})["code"] == "version_conflict"
    assert "+tres" in api.get("/api/diff/a/b.md", params=W).json()["diff"]
    api.post("/api/artifacts/a/b.md/revert", params=W, json={"to": 1})
    api.post("/api/artifacts/a/b.md/archive", params=W, json={})
    assert api.get("/api/artifacts", params=W).json() == []
    api.post("/api/artifacts/a/b.md/restore", params=W)
    assert api.get("/api/artifacts/a/b.md", params=W).json()["text"] == "1\n2\n3\n4\n5\n"
    assert len(api.get("/api/history/a/b.md", params=W).json()) == 6
    invalid = api.put("/api/artifacts/releases/1", params=W, json={"text": "{}"})
    assert "name: Field required" in invalid.json()["error"]


def test_bytes_are_kept_and_never_served_as_a_page(one):
    api, data = one.client(), "é\r\nb\r\n".encode("utf-16")
    api.put("/api/artifacts/a.html", params=W, json={"base64": base64.b64encode(data).decode()})
    api.put("/api/artifacts/a.html", params=W, json={"text": "é\nc\n", "base": 1})
    raw = api.get("/api/raw/a.html", params=W)
    assert raw.content == "é\r\nc\r\n".encode("utf-16")
    assert raw.headers["content-type"] == "application/octet-stream"
    api.put("/api/artifacts/a.html", params=W, json={"base64": "", "base": 2})
    assert api.get("/api/raw/a.html", params=W).content == b""
