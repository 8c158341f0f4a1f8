// The list of sandboxes, and the dialogs for one.

import { get, send, session } from "./api.js";
import { facts, openDialog } from "./dialogs.js";
import { badge, empty, html, matches, replace, searchBox, select } from "./dom.js";
import * as format from "./format.js";
import { BYTES, CPU, plotOf, trend } from "./plots.js";
import { Table } from "./table.js";

const NEAR_THE_LIMIT = 0.9;

function labels(sandbox) {
  return Object.entries(sandbox.metadata).map(([name, value]) => `${name}=${value}`).join("  ");
}

function measured(used, limit, ...content) {
  const isHot = limit && used >= NEAR_THE_LIMIT * limit;
  return html("span", { class: isHot ? "hot" : null, title: isHot ? "At or near its limit" : null }, ...content);
}

function nameCell(sandbox) {
  const attributes = { class: "link id", "data-key": sandbox.id, click: () => showDetails(sandbox) };
  return [html("button", attributes, sandbox.id), html("bdi", { class: "clipped muted small" }, labels(sandbox))];
}

function processorCell(sandbox) {
  const drawn = sandbox.cpu !== null && trend(sandbox.cpu_trend, sandbox.cpu_limit ?? 1);
  const content = html("span", { class: "with-trend" }, drawn, html("span", {}, format.percent(sandbox.cpu)));
  return measured(sandbox.cpu, sandbox.cpu_limit ?? 1, content);
}

function bytesColumn(label, field) {
  const cell = (sandbox) => measured(sandbox[field], sandbox[`${field}_limit`], format.bytes(sandbox[field]));
  return { label, class: "number", cell, sortBy: (sandbox) => sandbox[field] ?? -1 };
}

function stopButton(sandbox) {
  if (sandbox.state === "idle") return null;
  const attributes = { "aria-label": `Stop ${sandbox.id}`, "data-key": `stop ${sandbox.id}` };
  return html("button", { ...attributes, click: () => confirmStop(sandbox) }, "Stop");
}

export function columns() {
  const tenant = (sandbox) => html("span", { class: "clipped" }, sandbox.tenant);
  const age = (sandbox) => format.age(sandbox.created);
  return [
    { label: "Sandbox", cell: nameCell, sortBy: (sandbox) => sandbox.id },
    session.isAdmin && { label: "Tenant", cell: tenant, sortBy: (sandbox) => sandbox.tenant },
    { label: "State", cell: (sandbox) => badge(sandbox.state), sortBy: (sandbox) => sandbox.state },
    { label: "Processor", class: "number", cell: processorCell, sortBy: byProcessor },
    bytesColumn("Memory", "memory"),
    bytesColumn("Disk", "disk"),
    { label: "Age", class: "number least", cell: age, sortBy: (sandbox) => -Date.parse(sandbox.created) },
    { label: "Actions", class: "actions", cell: stopButton },
  ];
}

// One that runs and has yet to be measured comes before those that are idle.
export function byProcessor(sandbox) {
  return sandbox.cpu ?? (sandbox.state === "idle" ? -2 : -1);
}

function confirmStop(sandbox) {
  const content = [
    facts([["Sandbox", html("code", {}, sandbox.id)], ["Tenant", sandbox.tenant], ["Processor", format.percent(sandbox.cpu)]]),
    html("p", {}, "Its processes end at once. Its files are kept, and its next call starts it again."),
  ];
  async function run() {
    await send("POST", `sandboxes/${sandbox.id}/stop`);
    return `Stopped ${sandbox.id}.`;
  }
  openDialog({ title: "Stop this sandbox?", content, action: { label: "Stop sandbox", run } });
}

function confirmDeletion(sandbox) {
  const content = html("p", {}, `This removes ${sandbox.id} of ${sandbox.tenant}, with all its files. It cannot be undone.`);
  async function run() {
    await send("DELETE", `sandboxes/${sandbox.id}`);
    return `Deleted ${sandbox.id}.`;
  }
  document.querySelector("dialog").close();
  openDialog({ title: "Delete this sandbox?", content, action: { label: "Delete sandbox", run } });
}

async function showDetails(sandbox) {
  const plots = html("div", { class: "row" }, html("div", { class: "card loading" }));
  const limits = [
    sandbox.cpu_limit && format.count(sandbox.cpu_limit, "core"),
    sandbox.memory_limit && `${format.bytes(sandbox.memory_limit)} of memory`,
    `${format.bytes(sandbox.disk_limit)} of disk`,
  ];
  const described = facts([
    ["Tenant", sandbox.tenant],
    ["State", badge(sandbox.state)],
    ["Policy", sandbox.policy],
    ["Limits", limits.filter(Boolean).join(", ")],
    ["Created", format.date(sandbox.created)],
    ["Expires", format.date(sandbox.expires)],
    ["Metadata", html("bdi", {}, labels(sandbox) || "None")],
  ]);
  const aside = session.isAdmin && html("button", { type: "button", click: () => confirmDeletion(sandbox) }, "Delete…");
  openDialog({ title: sandbox.id, content: [plots, described], aside, isWide: true });
  try {
    replace(plots, history(await get(`sandboxes/${sandbox.id}/readings`)));
  } catch (error) {
    replace(plots, empty("Its readings cannot be loaded", error.message));
  }
}

function history(readings) {
  if (readings.length < 2) return empty("No recent readings", "A sandbox is measured every few seconds while it runs.");
  return [
    plotOf("Processor", readings, "cpu", CPU),
    plotOf("Memory", readings, "memory", BYTES),
    plotOf("Disk", readings, "disk", BYTES),
  ];
}

export function sandboxesView(query) {
  let all = [];
  const table = new Table(columns(), "Processor");
  const search = searchBox("Search by id, tenant, policy or metadata", draw, query.get("search"));
  const state = select("State", { "": "Any state", running: "Running", paused: "Paused", idle: "Idle" }, draw);
  const total = html("span", { class: "muted last", role: "status" });

  function draw() {
    const found = all
      .filter((each) => each.state.startsWith(state.value))
      .filter((each) => matches(search.value, each.id, each.tenant, each.policy, labels(each)));
    const whole = format.count(all.length, "sandbox", "sandboxes");
    const summary = found.length === all.length ? whole : `${found.length} of ${whole}`;
    if (total.textContent !== summary) total.textContent = summary; // A screen reader announces each change.
    const none = empty("No sandboxes yet", "They appear here as soon as a program makes one.");
    table.show(found, all.length ? empty("No sandbox matches", "Try other words, or any state.") : none);
  }

  return {
    elements: [html("div", { class: "toolbar" }, search, state, total), html("div", { class: "card" }, table.element)],
    load: () => get("sandboxes"),
    show(sandboxes) {
      all = sandboxes;
      draw();
    },
  };
}
