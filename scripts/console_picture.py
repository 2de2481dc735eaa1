"""Takes the README's picture of the console: a real server under a light load, in headless Chromium.

.venv/bin/python scripts/console_picture.py docs/console.png
"""

import argparse
import asyncio
import contextlib
import random
import shutil
import sys
import tempfile
from pathlib import Path

import aiohttp
from launch import SMOL, Server, stream
from playwright.async_api import Page, async_playwright

_ROOT = Path(__file__).parents[1]
_QUESTIONS = (
    "Summarise this.",
    "What may I do under these terms?",
    "Explain this to a child.",
    "Who is it for?",
)
_TURNS = ("What is the capital of France?", "Name three things to see there, briefly.")
_CLIENTS = 3


async def _ask_about_the_licence(url: str, seed: int) -> None:
    """The passages recur, and together outgrow the KV cache, so the tiers have work."""
    rng, text = random.Random(seed), " ".join((_ROOT / "LICENSE").read_text().split())
    async with aiohttp.ClientSession() as session:
        while True:
            start = 900 * rng.randrange(8)
            turns = {"system": text[start : start + 900], "user": rng.choice(_QUESTIONS)}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            body = {"messages": messages, "max_tokens": rng.randrange(30, 90), "seed": rng.randrange(1000)}
            async for _ in stream(session, f"{url}/v1/chat/completions", body):
                pass
            await asyncio.sleep(rng.uniform(0.1, 1.5))


async def _chat_and_replay(page: Page) -> None:
    await page.click("#settings-box summary")
    await page.fill("[name=temperature]", "0")
    await page.fill("[name=max_tokens]", "160")
    await page.click("#settings-box summary")
    for number, turn in enumerate(_TURNS):
        await page.fill("#prompt", turn)
        await page.press("#prompt", "Enter")
        link = await page.locator("#messages a").nth(number).get_attribute("href")
    await page.locator("#timeline code", has_text=str(link).partition("=")[2]).wait_for()
    await page.get_by_role("button", name="Replay").click()
    await page.get_by_text("Identical").wait_for()


async def _photograph(url: str, chromium: str, seconds: float) -> bytes:
    async with async_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-lcd-text"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        page = await browser.new_page(viewport={"width": 1440, "height": 960}, color_scheme="dark")
        page.set_default_timeout(120_000)
        await page.goto(url)
        clients = asyncio.gather(*(_ask_about_the_licence(url, seed) for seed in range(_CLIENTS)))
        await asyncio.sleep(seconds)
        await _chat_and_replay(page)
        await page.locator(".stage path[data-busy]").first.wait_for(state="attached")
        picture = await page.screenshot()
        clients.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await clients
        await browser.close()
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, default=30, help="of load before the chat (default: 30)")
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        sys.exit("There is no chromium on PATH.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["--served-model-name", "SmolLM2-135M", "--quantization", "q8_0", "--topology", "pcd"]
        flags += ["--kv-cache-size", "32MB", "--kv-ram-size", "48MB", "--kv-disk-dir", str(folder / "kv")]
        flags += ["--max-model-len", "1024", "--record", "--port", "0"]
        with Server(["serve", SMOL, *flags], folder / "server.log", folder) as server:
            server.wait_healthy()
            arguments.output.write_bytes(asyncio.run(_photograph(server.url, chromium, arguments.seconds)))


if __name__ == "__main__":
    main()
