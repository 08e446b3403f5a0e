"""The clients that don't go through httpx's own transport, behind one blocking `ask`."""

import asyncio
import json
import ssl

import pytest

from support.http_clients import SECRET, Sdk

PATH = f"/v1/chat/completions?key={SECRET}"


def _body(stream):
    return json.dumps({"stream": bool(stream), "prompt": SECRET}).encode()


class _Plain:
    """`ask` returns the model's text, and raises for an error's status or an error in a stream."""

    def __init__(self, url, trust):
        self.url, self.trust, self.heard = url + PATH, trust, []

    def _hear(self, line):
        if line.startswith(b"data: {"):
            event = json.loads(line[5:])
            assert "error" not in event, line
            self.heard.append(event["choices"][0]["delta"]["content"])

    def _text(self, status, body):
        assert status == 200, f"{status} {body}"
        return json.loads(body)["choices"][0]["message"]["content"]

    def ask(self, stream=False):
        self.heard = []
        return self._ask(stream) or "".join(self.heard)

    def close(self):
        self.client.close()


class Requests(_Plain):
    def __init__(self, url, trust):
        super().__init__(url, trust)
        self.client = pytest.importorskip("requests").Session()

    def _ask(self, stream):
        options = {"data": _body(stream), "stream": stream, "verify": self.trust or True}
        with self.client.post(self.url, **options) as response:
            if not (stream and response.ok):
                return self._text(response.status_code, response.content)
            for line in response.iter_lines(1):
                self._hear(line)


class Urllib3(_Plain):
    def __init__(self, url, trust):
        super().__init__(url, trust)
        manager = pytest.importorskip("urllib3").PoolManager
        # With its one connection lost, the next request would wait for ever.
        self.client = manager(ca_certs=trust, maxsize=1, block=True, retries=False)

    def _ask(self, stream):
        options = {"body": _body(stream), "preload_content": not stream, "pool_timeout": 5}
        response = self.client.urlopen("POST", self.url, **options)
        if not stream or response.status != 200:
            return self._text(response.status, response.data)
        for chunk in response.stream(decode_content=True):
            self._hear(chunk)

    def close(self):
        self.client.clear()


class Aiohttp(_Plain):
    def __init__(self, url, trust):
        super().__init__(url, trust)
        self.loop = asyncio.new_event_loop()
        self.client = self.loop.run_until_complete(aiohttp_session(trust))

    def _ask(self, stream):
        return self.loop.run_until_complete(self.awaited(stream))

    async def awaited(self, stream):
        async with self.client.post(self.url, data=_body(stream)) as response:
            if not (stream and response.ok):
                return self._text(response.status, await response.read())
            async for line in response.content:
                self._hear(line)

    def close(self):
        if not self.loop.is_running():
            self.loop.run_until_complete(self.client.close())
            self.loop.close()


async def aiohttp_session(trust, **options):
    aiohttp = pytest.importorskip("aiohttp")
    tls = {"ssl": ssl.create_default_context(cafile=trust)} if trust else {}
    connector, never = aiohttp.TCPConnector(**tls, **options), aiohttp.ClientTimeout()
    return aiohttp.ClientSession(connector=connector, timeout=never)


class Bedrock(_Plain):
    session = None  # making one takes longer than most tests

    def __init__(self, url, trust, tries=1):
        super().__init__(url, trust)
        Bedrock.session = Bedrock.session or pytest.importorskip("botocore.session").Session()
        config = pytest.importorskip("botocore.config").Config
        self.client = self.session.create_client(
            "bedrock-runtime",
            "us-east-1",
            endpoint_url=url,
            verify=trust,
            aws_access_key_id="dummy",
            aws_secret_access_key=SECRET,
            config=config(read_timeout=None, retries={"total_max_attempts": tries}),
        )

    def _ask(self, stream):
        question = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": SECRET}]}]}
        if not stream:
            return self.client.converse(**question)["output"]["message"]["content"][0]["text"]
        for event in self.client.converse_stream(**question)["stream"]:
            if delta := event.get("contentBlockDelta"):
                self.heard.append(delta["delta"]["text"])


def openai_on_aiohttp(url, trust):
    """As LiteLLM does it: an httpx transport that sends with aiohttp, and leaves bodies packed."""
    sdk = Sdk("openai-async", url)
    library, session = sdk.library, sdk.loop.run_until_complete(aiohttp_session(trust))

    class Body(library.AsyncByteStream):
        def __init__(self, response):
            self.response = response

        def __aiter__(self):
            return self.response.content.iter_chunked(1 << 14)

        async def aclose(self):
            self.response.close()

    class Transport(library.AsyncBaseTransport):
        async def handle_async_request(self, request):
            options = {"headers": request.headers, "data": request.content}
            got = await session.post(str(request.url), auto_decompress=False, **options)
            return library.Response(got.status, headers=got.headers, stream=Body(got))

        async def aclose(self):
            await session.close()

    sdk.client._client._transport = Transport()
    return sdk


CLIENTS = {
    "requests": Requests,
    "urllib3": Urllib3,
    "aiohttp": Aiohttp,
    "bedrock": Bedrock,
    "openai-on-aiohttp": openai_on_aiohttp,
}
