// What has been used over hours and days, and its export.

import { get, send, session } from "./api.js";
import { toast } from "./dialogs.js";
import { empty, html, replace, select, tile } from "./dom.js";
import * as format from "./format.js";
import { plot } from "./plots.js";
import { Table } from "./table.js";

const HOUR = 3600000;
const PERIODS = { 24: "Last 24 hours", 168: "Last 7 days", 720: "Last 30 days" };
const HOURS_A_BAR = { 24: 1, 168: 6, 720: 24 };
const AMOUNTS = {
  running_seconds: ["Running time", "hours"],
  cpu_seconds: ["Processor", "core-hours"],
  memory_gib_seconds: ["Memory", "GiB-hours"],
  disk_gib_seconds: ["Disk", "GiB-hours"],
};

function inHours(seconds) {
  return format.number(seconds / 3600);
}

function renew() {
  dispatchEvent(new Event("stale"));
}

// The start of a period whose last hour is the present one.
function startOf(hours) {
  return (Math.floor(Date.now() / HOUR) + 1 - hours) * HOUR;
}

function bars(totals, field, hours, start) {
  const width = HOURS_A_BAR[hours] * HOUR;
  const points = Array.from({ length: hours / HOURS_A_BAR[hours] }, (_, index) => [start + index * width, 0]);
  for (const total of totals) {
    const point = points[Math.floor((Date.parse(total.hour) - start) / width)] ?? points.at(-1);
    point[1] += total[field] / 3600;
  }
  const [name, unit] = AMOUNTS[field];
  return plot(`${name}, in ${unit}`, points, { show: format.number, least: 0.002, when: format.date, hasBars: true });
}

async function download(query) {
  try {
    const response = await send("GET", `usage?${new URLSearchParams({ ...query, format: "csv" })}`);
    const href = URL.createObjectURL(await response.blob());
    html("a", { href, download: "usage.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    toast(`The export failed. ${error.message}`);
  }
}

export function usageView() {
  const period = select("Period", PERIODS, renew);
  const names = Object.entries(AMOUNTS).map(([field, [name]]) => [field, name]);
  const amount = select("Plotted amount", Object.fromEntries(names), renew);
  const tenant = select("Tenant", { "": "All tenants" }, renew);
  const [numbers, history] = ["tiles", "stack"].map((name) => html("div", { class: name }));
  const columns = Object.entries(AMOUNTS).map(([field, [name, unit]]) => {
    return { label: `${name} (${unit})`, class: "number", cell: (row) => inHours(row[field]), sortBy: (row) => row[field] };
  });
  const table = new Table([{ label: "Tenant", cell: (row) => row.tenant, sortBy: (row) => row.tenant }, ...columns], columns[0].label);

  function query() {
    const since = new Date(startOf(period.value)).toISOString();
    return tenant.value ? { since, tenant: tenant.value } : { since };
  }

  const exporter = html("button", { class: "last", click: () => download(query()) }, "Export as CSV");
  const toolbar = html("div", { class: "toolbar" }, period, session.isAdmin && tenant, amount, exporter);
  return {
    elements: [toolbar, numbers, history, html("div", { class: "card" }, table.element)],
    load() {
      const asked = query();
      const totals = ["hour", "tenant"].map((by) => get("usage/totals", { ...asked, by }));
      return Promise.all([...totals, period.value, Date.parse(asked.since)]);
    },
    show([byHour, byTenant, hours, start]) {
      const offered = new Set([...tenant.options].map((option) => option.value));
      tenant.append(...byTenant.filter((row) => !offered.has(row.tenant)).map((row) => new Option(row.tenant)));
      const sum = (field) => byTenant.reduce((total, row) => total + row[field], 0);
      replace(numbers, Object.entries(AMOUNTS).map(([field, [name, unit]]) => tile(name, inHours(sum(field)), unit)));
      replace(history, byHour.length > 0 && bars(byHour, amount.value, hours, start));
      table.show(byTenant, empty("Nothing was used in this period", "Usage is recorded every few seconds, by the hour."));
    },
  };
}
