// What lies on the server's disk or engine, and belongs to no record.

import { get, send } from "./api.js";
import { facts, openDialog } from "./dialogs.js";
import { empty, html } from "./dom.js";
import { Table } from "./table.js";

function confirmRemoval(orphan) {
  const content = [
    facts([["Id", html("code", {}, orphan.id)], ["Parts", orphan.parts.join(", ")]]),
    html("p", {}, "It may hold the only copy of a tenant's work. This cannot be undone."),
  ];
  async function run() {
    await send("DELETE", `orphans/${orphan.id}`);
    return `Removed ${orphan.id}.`;
  }
  openDialog({ title: "Remove this orphan?", content, action: { label: "Remove", run } });
}

function removeButton(orphan) {
  if (!orphan.is_ours) return html("span", { class: "muted" }, "Perhaps another server's");
  const name = `Remove ${orphan.id}`;
  return html("button", { "aria-label": name, "data-key": name, click: () => confirmRemoval(orphan) }, "Remove");
}

export function orphansView() {
  const table = new Table([
    { label: "Id", cell: (orphan) => html("code", {}, orphan.id), sortBy: (orphan) => orphan.id },
    { label: "Parts", cell: (orphan) => orphan.parts.join(", ") },
    { label: "Actions", class: "actions", cell: removeButton },
  ]);
  return {
    elements: [html("div", { class: "card" }, table.element)],
    load: () => get("orphans"),
    show: (orphans) => table.show(orphans, empty("No orphans", "A restore can leave some: whatever was made after its back-up.")),
  };
}
