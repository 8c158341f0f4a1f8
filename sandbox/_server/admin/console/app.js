// Signing in, the choice of a view, and keeping it fresh.
//
// A view has `elements`, a `load` that asks the server, and a `show` that is given the answer.

import { session, signIn, signOut } from "./api.js";
import { html, svg } from "./dom.js";
import { eventsView } from "./events.js";
import * as format from "./format.js";
import { orphansView } from "./orphans.js";
import { overviewView } from "./overview.js";
import { sandboxesView } from "./sandboxes.js";
import { tenantsView } from "./tenants.js";
import { usageView } from "./usage.js";

const REFRESH_MILLISECONDS = 5000;
const PAGES = {
  overview: {
    title: "Overview",
    subtitle: "Now, and over the last 15 minutes.",
    icon: "M3 12h4l3-7 4 14 3-7h4",
    view: overviewView,
  },
  sandboxes: {
    title: "Sandboxes",
    subtitle: "Measured from outside. 100% is one core.",
    icon: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
    view: sandboxesView,
  },
  tenants: {
    title: "Tenants",
    subtitle: "What each uses now, and may use.",
    icon: "M8 8a4 4 0 108 0 4 4 0 10-8 0M4 21c1-7 15-7 16 0",
    view: tenantsView,
  },
  usage: {
    title: "Usage",
    subtitle: "Recorded by the hour, deleted sandboxes included.",
    icon: "M5 20v-7M12 20V4M19 20V9",
    view: usageView,
  },
  denials: {
    title: "Denials",
    subtitle: "What a policy or a limit has refused.",
    icon: "M3 12a9 9 0 1018 0 9 9 0 10-18 0M6 6l12 12",
    view: () => eventsView("denial"),
  },
  failures: {
    title: "Failures",
    subtitle: "What has gone wrong on the server's side.",
    icon: "M12 4l9 16H3zM12 10v4M12 17v.1",
    view: () => eventsView("failure"),
  },
  orphans: {
    title: "Orphans",
    subtitle: "Files and containers that no record names.",
    icon: "M4 5h16v4H4zM6 9v11h12V9M10 13h4",
    view: orphansView,
    needsAdmin: true,
  },
};

const byId = (id) => document.getElementById(id);
const nav = document.querySelector("nav");
let view = null;
let isShown = false; // whether the view has had its first answer
let latestRequest = 0;
let timer;

function offeredPages() {
  return Object.entries(PAGES).filter(([, page]) => session.isAdmin || !page.needsAdmin);
}

function openPage() {
  if (byId("frame").hidden) return;
  const [wanted, query] = location.hash.slice(1).split("?");
  const [name, page] = offeredPages().find(([name]) => name === wanted) ?? offeredPages()[0];
  for (const link of nav.children) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  document.title = `${page.title} · Sandbox console`;
  byId("title").textContent = page.title;
  byId("subtitle").textContent = page.subtitle;
  byId("trouble").hidden = true;
  byId("freshness").textContent = "";
  byId("view").replaceChildren(html("div", { class: "card loading", role: "progressbar", "aria-label": "Loading" }));
  byId("title").focus();
  view = page.view(new URLSearchParams(query));
  isShown = false;
  refresh();
}

// Redrawing would take away what the person is selecting, or the button to which a dialog returns.
function mustWait() {
  const isSelecting = !getSelection().isCollapsed && byId("view").contains(getSelection().anchorNode);
  return document.hidden || isSelecting || document.querySelector("dialog");
}

async function refresh() {
  clearTimeout(timer);
  if (!view) return;
  const request = ++latestRequest;
  const outcome = await view.load().then((data) => ({ data }), (error) => ({ error }));
  if (request !== latestRequest) return;
  if (outcome.error?.status === 401) return showSignIn("The token is no longer valid.");
  byId("trouble").hidden = !outcome.error;
  if (outcome.error) {
    showTrouble(outcome.error);
  } else if (!isShown || !document.querySelector("dialog")) {
    show(outcome.data);
  }
  refreshLater();
}

function refreshLater() {
  timer = setTimeout(() => (mustWait() ? refreshLater() : refresh()), REFRESH_MILLISECONDS);
}

function show(data) {
  view.show(data);
  if (!isShown) byId("view").replaceChildren(...view.elements.filter(Boolean));
  isShown = true;
  byId("freshness").textContent = `Updated ${format.clock(Date.now())}`;
}

function showTrouble(error) {
  byId("trouble").firstElementChild.textContent = error.message + (isShown ? " What you see may be out of date." : "");
  if (!isShown) byId("view").replaceChildren();
}

function showSignIn(problem = "") {
  signOut();
  view = null;
  latestRequest += 1;
  document.querySelector("dialog")?.close();
  byId("view").replaceChildren();
  byId("frame").hidden = true;
  byId("sign-in").hidden = false;
  byId("sign-in-problem").textContent = problem;
  byId("token").focus();
}

async function enter(token) {
  try {
    await signIn(token);
  } catch (error) {
    return showSignIn(error.status === 401 ? "That token is unknown or revoked." : error.message);
  }
  const links = offeredPages().map(([name, page]) => {
    const icon = svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: page.icon }));
    return html("a", { href: `#${name}` }, icon, page.title);
  });
  nav.replaceChildren(...links);
  byId("who").textContent = session.tenant ?? "Operator";
  byId("token").value = "";
  byId("sign-in").hidden = true;
  byId("frame").hidden = false;
  openPage();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
  byId("theme").ariaLabel = `${byId("theme").textContent} theme`;
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => setTheme(localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.addEventListener("change", followTheme);
followTheme();

byId("theme").addEventListener("click", () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  followTheme();
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  enter(byId("token").value.trim());
});
byId("sign-out").addEventListener("click", () => showSignIn());
byId("retry").addEventListener("click", refresh);
addEventListener("hashchange", openPage);
addEventListener("stale", refresh);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, dialog")) {
    event.preventDefault();
    search.focus();
  }
});

if (session.token) {
  enter(session.token);
} else {
  showSignIn();
}
