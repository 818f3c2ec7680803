"""No file that a tool returns can get a run's requests refused for good."""

import base64
import io
import json
import random
import re

import pytest
from PIL import Image
from pydantic_ai import BinaryContent, ToolReturn

from backstay import DeepAgentDeps, StateBackend, create_deep_agent
from backstay.core import limits
from backstay.testing import Call
from tests.support.helpers import drain
from tests.support.provider import Fault


def picture(width=8, height=8, shade=0, kind="png"):
    Image.new("L", (width, height), shade).save(data := io.BytesIO(), kind)
    return BinaryContent(data.getvalue(), media_type=f"image/{kind}")


def images(body):
    found = re.findall(r'(?:"data": "|base64,)([\w+/=]+)', json.dumps(body))
    return list(map(base64.b64decode, found))


def showing(provider, *steps, protocol="anthropic", wrap=lambda files: files):
    def show(n: int) -> object:
        return wrap(steps[n])

    provider.script = [*(Call("show", n=n) for n in range(len(steps))), "done"]
    return create_deep_agent(provider.model(protocol), tools=[show])


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: ToolReturn("Here.", content=it)])
async def test_a_tall_image_is_scaled_the_same_way_each_time(provider, protocol, wrap):
    await showing(provider, [picture(640, 9_000)], [], protocol=protocol, wrap=wrap).run("go")
    [first], [second] = (images(e.body) for e in provider.exchanges[1:])
    assert (Image.open(io.BytesIO(first)).size, second) == ((142, 2_000), first)
    assert "scaled from 640x9000 to 142x2000" in str(provider.exchanges[-1].body)


@pytest.mark.slow
async def test_a_heavy_photo_is_read_and_made_light(provider):
    noise = Image.frombytes("RGB", (1_400, 1_400), random.Random(0).randbytes(3 * 1_400**2))
    noise.save(data := io.BytesIO(), "png", compress_level=0)
    provider.script = [Call("read", file_path="a.png"), "done"]
    deps = DeepAgentDeps(StateBackend({"a.png": data.getvalue()}))
    await create_deep_agent(provider.model()).run("go", deps=deps)
    [sent] = images(provider.exchanges[-1].body)
    assert len(sent) < limits.IMAGE_BYTES < data.tell()


async def test_a_wrong_media_type_is_put_right(provider):
    await showing(provider, [BinaryContent(picture(kind="jpeg").data, media_type="image/png")]).run(
        "go"
    )
    assert '"media_type": "image/jpeg"' in json.dumps(provider.exchanges[-1].body)


@pytest.mark.parametrize("limit", ["REQUEST_FILES", "REQUEST_FILE_BYTES", "the provider's"])
async def test_the_newest_images_are_sent_within_the_limit(provider, limit, monkeypatch):
    steps = [[picture(shade=2 * n), picture(shade=2 * n + 1)] for n in range(8)]
    if limit.isupper():
        monkeypatch.setattr(limits, limit, 6 * (len(picture().data) + 5 if "BYTES" in limit else 1))
    provider.fault_for = lambda body: len(images(body)) > 6 and Fault(400)
    await showing(provider, *steps).run("go")
    served = [e for e in provider.exchanges if e.usage]
    assert [images(e.body)[-2:] for e in served[1:]] == [[f.data for f in step] for step in steps]
    assert len(provider.exchanges) - len(served) == (not limit.isupper())


@pytest.mark.parametrize("handler", [None, drain])
@pytest.mark.parametrize(
    "refusal",
    [
        Fault(400, body={"error": {"message": "Unbekannter Inhalt"}}),
        Fault(404, body={"error": {"message": "No endpoints found that support image input"}}),
        Fault(500, body={"error": {"message": "image input is not supported"}}),
    ],
)
async def test_a_text_only_model_is_told_of_the_image(provider, refusal, handler):
    provider.fault_for = lambda body: images(body) and refusal
    await showing(provider, [picture()], [], protocol="openai").run(
        "go", event_stream_handler=handler
    )
    assert "(image/png, " in str(provider.exchanges[-1].body)
    assert len(provider.exchanges) == 4


@pytest.mark.parametrize("kind", ["image/png", "application/pdf", "application/zip", "audio/wav"])
async def test_one_file_that_cannot_be_taken_costs_no_other(provider, protocol, kind):
    bad, good = BinaryContent(b"damaged", media_type=kind), picture()
    provider.fault_for = lambda body: bad.data in images(body) and Fault(400)
    await showing(provider, [good], [bad], [], protocol=protocol).run("go")
    assert images(provider.exchanges[-1].body) == [good.data]
    assert kind in str(provider.exchanges[-1].body)
