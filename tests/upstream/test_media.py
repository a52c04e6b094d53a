"""An image is fenced by its bytes and by its id. What only an id can fence is refused where the id may be lost."""

import base64
import io
import json

import pytest
from PIL import ExifTags, Image

from kvfence.cli.demo.engine import MODEL
from tests.support.clocked import ClockedEngine, described
from tests.support.gateway import CHAT, chat

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
STEADY = {"ttl_seconds": 10**8, "max_entries": 0}


def picture(form="PNG", **options):
    file = io.BytesIO()
    Image.linear_gradient("L").convert("RGB").resize((32, 16)).save(file, form, **options)
    return file.getvalue()


def showing(route, image):
    data = base64.b64encode(image).decode()
    url = "data:image/png;base64," + data
    if route == RESPONSES:
        return {"model": MODEL, "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    return chat(
        [block if route == MESSAGES else {"type": "image_url", "image_url": {"url": url}}], model=MODEL, max_tokens=1
    )


def image_in(body):
    part = body.get("messages", body.get("input"))[-1]["content"][-1]
    source = part.get("source", {}).get("data") or part["image_url"]
    return base64.b64decode((source if isinstance(source, str) else source["url"]).rpartition(",")[2], validate=True)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
async def test_each_tenant_sends_its_own_bytes_for_one_image(start, upstream, route):
    gateway = await start(cache=STEADY)
    for tenant in "aab":
        await gateway.post(showing(route, picture()), tenant, route)
    first, again, other = (image_in(sent.body) for sent in upstream.received)
    assert (first == again, first == other, picture() in (first, other)) == (True, False, False)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
async def test_no_pixel_changes_and_no_exif_id_stands_in_for_the_hash(gateway, upstream, form):
    exif = Image.Exif()
    exif.update({ExifTags.Base.ImageID: "0" * 32, ExifTags.Base.Make: "Camera"})
    await gateway.post(showing(MESSAGES, image := picture(form, exif=exif)), path=MESSAGES)
    given, sent = (Image.open(io.BytesIO(one)) for one in (image, image_in(upstream.last)))
    assert (sent.size, sent.tobytes()) == (given.size, given.tobytes())
    assert (ExifTags.Base.ImageID in given.getexif()) == (form not in ("GIF", "BMP"))
    assert ExifTags.Base.ImageID not in sent.getexif()
    assert sent.getexif().get(ExifTags.Base.Make) == given.getexif().get(ExifTags.Base.Make)


@pytest.mark.parametrize("url", ["data:image/png,raw", "data:image/png;base64,A", "data:image/png;base64,é"])
async def test_an_image_that_is_not_base64_is_refused(gateway, upstream, url):
    reply = await gateway.post(chat([{"type": "image_url", "image_url": {"url": url}}]))
    assert (reply.status_code, "Base64" in reply.text, upstream.received) == (400, True, [])


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (CHAT, {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}),
        (CHAT, {"type": "image_url", "image_url": {"url": "https://cdn.example.com/a.png"}}),
        (MESSAGES, {"type": "image", "source": {"type": "url", "url": "https://cdn.example.com/a.png"}}),
    ],
)
@pytest.mark.parametrize("behind_a_router", [False, True])
async def test_what_only_an_id_can_fence_goes_only_where_the_id_arrives(start, upstream, route, part, behind_a_router):
    upstream.pages["/openapi.json"] = described() if behind_a_router else described(CHAT, MESSAGES)
    gateway = await start(main={"canary": True}, sanitize={"media_hosts": ["cdn.example.com"]})
    reply = await gateway.post(chat([part], model=MODEL, max_tokens=1), path=route)
    if behind_a_router or route == MESSAGES:
        assert (reply.status_code, "dedicated upstream" in reply.text) == (400, True)
    else:
        # The canary's calls go on meanwhile.
        (sent,) = [one.body for one in upstream.received if part["type"].encode() in one.raw]
        assert (reply.status_code, len(sent["messages"][0]["content"][0]["uuid"])) == (200, 32)


@pytest.mark.parametrize(("by_pixels", "status"), [(False, 200), (True, 503)])
async def test_another_engine_gets_images_only_if_the_clock_shows_them_apart(
    start, upstream, monkeypatch, by_pixels, status
):
    def key(body):
        image = "image_url" in json.dumps(body) and image_in(body)
        return Image.open(io.BytesIO(image)).tobytes() if image and by_pixels else image

    upstream.engine = ClockedEngine(monkeypatch, reports_on=[CHAT])
    upstream.engine.shared_key = key
    gateway = await start(main={"canary": True, "engine": "generic"})
    assert (await gateway.post(showing(CHAT, picture()))).status_code == status
