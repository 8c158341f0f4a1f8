// The first page: the load, the busiest sandboxes, and what has gone wrong.

import { get } from "./api.js";
import { card, empty, html, replace, tile } from "./dom.js";
import { NONE, eventList } from "./events.js";
import * as format from "./format.js";
import { BYTES, CPU, plotOf } from "./plots.js";
import { byProcessor, columns } from "./sandboxes.js";
import { Table } from "./table.js";

const BUSIEST = 5;
const LATEST = 3;

function seeAll(page) {
  return html("a", { href: `#${page}`, class: "small", "data-key": page, "aria-label": `All ${page}` }, "See all");
}

function tiles(sandboxes, running) {
  const sum = (field) => sandboxes.reduce((total, each) => total + each[field], 0);
  return [
    tile("Running", format.number(running.length), `of ${format.count(sandboxes.length, "sandbox", "sandboxes")}`),
    tile("Processor", format.percent(sum("cpu")), "100% is one core"),
    tile("Memory", format.bytes(sum("memory")), "in use"),
    tile("Disk", format.bytes(sum("disk")), "as last measured"),
  ];
}

function plots(load) {
  if (load.length < 2) return [];
  return [
    plotOf("Processor", load, "cpu", CPU),
    plotOf("Memory", load, "memory", BYTES),
    plotOf("Running sandboxes", load, "running", { show: format.number, least: 2 }),
  ];
}

function latest(title, kind, events) {
  return card(title, seeAll(`${kind}s`), events.length ? eventList(events, true) : empty(...NONE[kind]));
}

export function overviewView() {
  const [numbers, history, troubles] = ["tiles", "row", "row halves"].map((name) => html("div", { class: name }));
  const table = new Table(columns().filter(Boolean).map((column) => ({ ...column, sortBy: null })));
  const events = (kind) => get("events", { kind, limit: LATEST });

  return {
    elements: [numbers, history, card("Busiest sandboxes", seeAll("sandboxes"), table.element), troubles],
    load: () => Promise.all([get("sandboxes"), get("load"), events("denial"), events("failure")]),
    show([sandboxes, load, denials, failures]) {
      const running = sandboxes.filter((each) => each.state === "running");
      const busiest = running.toSorted((one, other) => byProcessor(other) - byProcessor(one)).slice(0, BUSIEST);
      replace(numbers, tiles(sandboxes, running));
      replace(history, plots(load));
      table.show(busiest, empty("Nothing is running", "A sandbox appears here from its first command on."));
      replace(troubles, latest("Latest denials", "denial", denials), latest("Latest failures", "failure", failures));
    },
  };
}
