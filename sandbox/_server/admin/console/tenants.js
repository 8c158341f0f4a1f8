// The tenants, with their limits.

import { get, send, session } from "./api.js";
import { facts, openDialog } from "./dialogs.js";
import { badge, empty, html, matches, searchBox } from "./dom.js";
import * as format from "./format.js";
import { Table } from "./table.js";

function confirmStop(tenant) {
  const running = format.count(tenant.running, "running sandbox", "running sandboxes");
  const text = `Its tokens are refused until you let it back, and the processes of its ${running} end. Its files are kept until they expire.`;
  async function run() {
    await send("POST", `tenants/${tenant.name}/stop`);
    return `Stopped ${tenant.name}.`;
  }
  openDialog({ title: `Stop ${tenant.name}?`, content: html("p", {}, text), action: { label: "Stop tenant", run } });
}

function confirmResume(tenant) {
  async function run() {
    await send("POST", `tenants/${tenant.name}/resume`);
    return `${tenant.name} is let back.`;
  }
  const content = html("p", {}, "Its tokens are accepted again.");
  openDialog({ title: `Let ${tenant.name} back?`, content, action: { label: "Let back", run, isHarmless: true } });
}

function editLimits(tenant) {
  const title = `Limits of ${tenant.name}`;
  if (!session.isAdmin) return openDialog({ title, content: facts(Object.entries(tenant.limits)) });

  const inputs = Object.entries(tenant.limits).map(([name, inForce]) => {
    const value = tenant.own_limits[name];
    return html("input", { type: "number", min: 0, name, value, placeholder: value === undefined ? inForce : "" });
  });
  async function run() {
    const changes = inputs.map((input) => [input.name, input.value === "" ? null : input.valueAsNumber]);
    await send("PATCH", `tenants/${tenant.name}/limits`, Object.fromEntries(changes));
    return `Saved the limits of ${tenant.name}.`;
  }
  const content = [
    html("p", { class: "muted" }, "Where a field is empty, the server's limit applies."),
    ...inputs.map((input) => html("label", { class: "field" }, html("code", {}, input.name), input)),
  ];
  openDialog({ title, content, action: { label: "Save", run, isHarmless: true } });
}

function actions(tenant) {
  function button(label, act) {
    const name = `${label} ${tenant.name}`;
    return html("button", { "aria-label": name, "data-key": name, click: () => act(tenant) }, label);
  }
  const stopOrResume = tenant.stopped ? button("Let back", confirmResume) : button("Stop", confirmStop);
  return [button("Limits", editLimits), session.isAdmin && stopOrResume];
}

function amount(label, field, show) {
  return { label, class: "number", cell: (tenant) => show(tenant[field]), sortBy: (tenant) => tenant[field] };
}

function name(tenant) {
  const href = `#sandboxes?${new URLSearchParams({ search: tenant.name })}`;
  return html("a", { href, class: "clipped", "data-key": tenant.name }, tenant.name);
}

function state(tenant) {
  if (tenant.stopped) return "stopped";
  return tenant.tokens ? "active" : "no token";
}

export function tenantsView() {
  let all = [];
  const search = searchBox("Search by name", draw);
  const columns = [
    { label: "Tenant", cell: name, sortBy: (tenant) => tenant.name },
    { label: "State", cell: (tenant) => badge(state(tenant)), sortBy: state },
    amount("Sandboxes", "sandboxes", format.number),
    amount("Running", "running", format.number),
    amount("Processor", "cpu", format.percent),
    amount("Memory", "memory", format.bytes),
    amount("Disk", "disk", format.bytes),
    { label: "Actions", class: "actions", cell: actions },
  ];
  const table = new Table(columns, "Processor");

  function draw() {
    const none = empty("No tenants yet", "Run “sandbox token create NAME” on the server to add one.");
    const found = all.filter((tenant) => matches(search.value, tenant.name));
    table.show(found, all.length ? empty("No tenant matches", "Try other words.") : none);
  }

  return {
    elements: [session.isAdmin && html("div", { class: "toolbar" }, search), html("div", { class: "card" }, table.element)],
    load: () => get("tenants"),
    show(tenants) {
      all = tenants;
      draw();
    },
  };
}
