"use strict";
const REFRESH_MS = 4000;

// Airflow keeps the chosen theme in the storage that this page shares with it.
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
function followTheme() {
  const chosen = localStorage.getItem("theme");
  document.documentElement.classList.toggle("dark", chosen === "dark" || (chosen !== "light" && systemIsDark.matches));
}
followTheme();
addEventListener("storage", followTheme);
systemIsDark.addEventListener("change", followTheme);

// Airflow's frame may not navigate the window around it, but a link in that window may.
addEventListener("click", (event) => {
  const link = event.target.closest("a[data-airflow]");
  if (link && parent !== window && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    Object.assign(parent.document.createElement("a"), { href: link.href }).click();
  }
});

// The log stays at its end, unless the reader has scrolled up.
function show(fresh) {
  const main = document.querySelector("main");
  const focused = main.contains(document.activeElement) && document.activeElement;
  const offsets = new Map();
  for (const box of main.querySelectorAll(".scroll")) {
    if (box.id !== "log" || box.scrollTop + box.clientHeight < box.scrollHeight - 4) offsets.set(box.id, box.scrollTop);
  }
  main.replaceChildren(...fresh.childNodes);
  for (const box of main.querySelectorAll(".scroll")) {
    box.scrollTop = offsets.get(box.id) ?? (box.id === "log" ? box.scrollHeight : 0);
  }
  if (focused) {
    [...main.querySelectorAll("a, pre")].find((element) => element.href === focused.href)?.focus({ preventScroll: true });
  }
}

async function refresh() {
  const stale = document.getElementById("stale");
  // Do not refresh a hidden page, or one in which the user is selecting text.
  if (!document.hidden && getSelection().isCollapsed) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      if (!response.ok) {
        throw new Error([401, 403].includes(response.status) ? "Log in to Airflow again." : `Airflow answered ${response.status}.`);
      }
      // Parse only <main>. The rest has a new nonce, which the browser would report as a CSP violation.
      const text = await response.text();
      const part = text.slice(text.lastIndexOf("<main>"));
      show(new DOMParser().parseFromString(part, "text/html").querySelector("main"));
      stale.hidden = true;
    } catch (error) {
      stale.textContent = `This is out of date. ${error.message}`;
      stale.hidden = false;
    }
  }
  setTimeout(refresh, REFRESH_MS);
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("log")?.scrollTo(0, 1e9);
  setTimeout(refresh, REFRESH_MS);
});
