"""Runs Debian's Chromium, headless and with no DNS. It is unpacked beside the sandbox's programs."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from sandbox import debian
from sandbox.cache import cached

PACKAGES = ("chromium", "fonts-inter-variable", "fonts-dejavu-core")
OFFLINE = ("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic")
TIMEOUT_MS = 180_000


def _install(root):
    debian.unpack(PACKAGES, root, without=("libc6", "libgcc-s1"))
    fonts = f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir>"
    mono = "<alias><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>"
    (root / "fonts.conf").write_text(f"{fonts}{mono}</fontconfig>")


@contextmanager
def chromium():
    root = cached("chromium", PACKAGES, "Installing Chromium", _install)
    libraries = root / "usr/lib/x86_64-linux-gnu"
    variables = {
        "LD_LIBRARY_PATH": f"{libraries}:{libraries}/pulseaudio",
        "FONTCONFIG_FILE": str(root / "fonts.conf"),
    }
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=root / "usr/lib/chromium/chromium",
            args=[*OFFLINE, "--disable-gpu"],
            env=os.environ | variables,
        )
        page = browser.new_page(viewport={"width": 1400, "height": 800}, reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        yield page
        browser.close()
