"""A TLS server on loopback stands in for the internet, and every name resolves to loopback."""

import asyncio
import base64
import socket
import ssl
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from orchestrator.core.items import InputAudio, InputVideo, Message
from orchestrator.core.problems import Problem
from orchestrator.intake.media import Media
from orchestrator.safety import addresses as network
from orchestrator.safety import images, public_http
from orchestrator.safety.images import fetch_image
from tests.support.mcp_server import PNG
from tests.support.mcp_wire import serving

WAV = b"RIFF\x24\0\0\0WAVEfmt "


@pytest.fixture
async def site(monkeypatch):
    site = SimpleNamespace(paths=[], public=True)

    async def handle(request):
        site.paths.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=PNG)
            case "/gate":
                login = request.headers.get("authorization")
                return web.Response(
                    status=302, headers={"location": "/in", "set-cookie": f"by={login[6:]}"}
                )
            case "/in" if request.cookies.get("by") == base64.b64encode(b"me:you").decode():
                return web.Response(body=PNG)
            case "/sound":
                return web.Response(body=WAV)
            case "/page":
                return web.Response(text="<html>", content_type="image/png")
            case "/to" | "/loop":
                site.public = "inside" not in request.query_string
                return web.Response(
                    status=302, headers={"location": request.query.get("u", "/loop")}
                )
            case "/endless" | "/slow":
                await (stream := web.StreamResponse()).prepare(request)
                while True:
                    await stream.write(PNG * (1000 if request.path == "/endless" else 1))
                    await asyncio.sleep(0.01)
        return web.Response(status=404)

    authority = trustme.CA()
    theirs, ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("pictures.example", "inside.example").configure_cert(theirs)
    authority.configure_trust(ours)
    resolve, is_public = socket.getaddrinfo, network.is_public
    async with serving(handle, tls=theirs) as site.port:
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
        monkeypatch.setattr(network, "is_public", lambda ip: site.public or is_public(ip))
        monkeypatch.setattr("orchestrator.safety.downloads.tls_context", lambda: ours)
        site.url = f"https://pictures.example:{site.port}"
        yield site


async def refusal(url):
    with pytest.raises(Problem) as raised:
        await fetch_image(url)
    assert (raised.value.status, "hunter2" in raised.value.message) == (400, False)
    return raised.value.message


async def test_audio_and_video_are_fetched_under_the_same_rules(site):
    async def ready(part, index=0, limit=1000):
        message = Message(role="user", content=[part])
        return (await Media(None, None, limit).in_message(message, index, 0)).content[0]

    sound = InputAudio(f"{site.url}/sound")
    assert (await ready(sound)).url == f"data:audio/wav;base64,{base64.b64encode(WAV).decode()}"
    with pytest.raises(Problem, match="max_body_bytes"):
        await ready(sound, limit=10)
    with pytest.raises(Problem, match="its format is none of mp4"):
        await ready(InputVideo(f"{site.url}/page"))
    site.public = False
    site.paths.clear()
    with pytest.raises(Problem, match="Could not fetch the audio"):
        await ready(sound)
    assert "could not be fetched" in (await ready(sound, index=-1)).text
    assert site.paths == []


async def test_an_image_becomes_a_data_url_also_after_a_redirect(site):
    expected = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert await fetch_image(f"{site.url}/to?u=/image") == expected


async def test_a_login_in_the_url_is_sent_and_a_cookie_lasts_through_a_redirect(site):
    assert await fetch_image(f"https://me:you@pictures.example:{site.port}/gate")
    assert site.paths == ["/gate", "/in"]


@pytest.mark.parametrize("host", ["pictures.example", "127.0.0.1", "0x7f.1", "[::ffff:127.0.0.1]"])
async def test_an_inner_address_is_not_dialled_however_it_is_written(site, host):
    site.public = False
    assert "may call" in await refusal(f"https://{host}:{site.port}/image")
    assert site.paths == []


async def test_a_redirect_cannot_lead_inside_or_off_https(site):
    assert "https" in await refusal(f"{site.url}/to?u=http://pictures.example:{site.port}/image")
    assert "may call" in await refusal(f"{site.url}/to?u=https://inside.example:{site.port}/image")
    assert site.paths == ["/to", "/to"]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/missing", "HTTP 404"),
        ("/page", "not a PNG"),
        ("/loop", "redirects more than"),
        ("/endless", "larger than 100000 bytes"),
        ("/slow", "more than 1 s"),
    ],
)
async def test_what_is_not_a_timely_image_is_refused(site, monkeypatch, path, reason):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 100_000)
    monkeypatch.setattr(images, "FETCH_SECONDS", 1)
    assert reason in await refusal(f"{site.url}{path}?signature=hunter2")


async def test_a_certificate_for_another_name_is_refused(site):
    assert "certificate" in await refusal(f"https://other.example:{site.port}/image")


def resolve_to(monkeypatch, *addresses):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, 0)) for each in addresses]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)


@pytest.fixture
def dead_address(site):
    """Its port is ours, and refuses connections."""
    with socket.socket() as held:
        try:
            held.bind(("127.0.0.2", site.port))
        except OSError:
            pytest.skip("this system has one loopback address")
        yield "127.0.0.2"


async def test_each_public_address_is_tried_and_no_other(site, dead_address, monkeypatch):
    resolve_to(monkeypatch, dead_address, "127.0.0.1")
    assert await fetch_image(f"{site.url}/image")
    monkeypatch.setattr(network, "is_public", lambda ip: str(ip) == dead_address)
    assert "refused" in await refusal(f"{site.url}/image")
    assert site.paths == ["/image"]


async def test_a_dead_second_address_does_not_spoil_the_first(site, dead_address, monkeypatch):
    resolve_to(monkeypatch, "127.0.0.1", dead_address)
    assert "certificate" in await refusal(f"https://other.example:{site.port}/image")
    monkeypatch.setattr(public_http, "_NEXT_ADDRESS_SECONDS", 1e-9)  # so the first is slow
    assert await fetch_image(f"{site.url}/image")


@pytest.mark.parametrize("url", ["", "file:///a.png", "https://", "https://[", "https://a:b/"])
async def test_a_malformed_url_is_refused(site, url):
    assert "URL" in (await refusal(url)).partition(".")[0]
