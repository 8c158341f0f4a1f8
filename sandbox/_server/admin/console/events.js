// Denials and failures.

import { get, session } from "./api.js";
import { badge, empty, html, matches, replace, searchBox } from "./dom.js";
import * as format from "./format.js";

export const NONE = {
  denial: ["Nothing was denied", "What a policy or a limit refuses is listed here for a week."],
  failure: ["Nothing has failed", "Errors of the server and its sandboxes are listed here for a week."],
};

function item(event, isBrief) {
  const address = `#sandboxes?${new URLSearchParams({ search: event.sandbox })}`;
  const facts = [
    badge(event.code, event.kind),
    event.count > 1 && html("span", {}, `${event.count} times`),
    session.isAdmin && html("span", {}, event.tenant || "The server"),
    !isBrief && event.sandbox && html("a", { class: "id", href: address, "data-key": event.time }, event.sandbox),
    !isBrief && event.request && html("span", {}, "request ", html("code", {}, event.request)),
    html("time", { datetime: event.time, title: format.date(event.time) }, `${format.age(event.time)} ago`),
  ];
  const text = [event.message, event.detail].filter(Boolean).join(": ");
  return html("li", {}, html("div", { class: "facts" }, facts), html("p", {}, text));
}

export function eventList(events, isBrief) {
  return html("ul", { class: isBrief ? "events brief" : "events" }, events.map((event) => item(event, isBrief)));
}

export function eventsView(kind) {
  let all = [];
  const search = searchBox("Search by text, tenant, sandbox or request", draw);
  const list = html("div", { class: "card" });

  function draw() {
    const found = all.filter((each) => {
      return matches(search.value, each.code, each.message, each.detail, each.tenant, each.sandbox, each.request);
    });
    const none = all.length ? empty("Nothing matches", "Try other words.") : empty(...NONE[kind]);
    replace(list, found.length ? eventList(found, false) : none);
  }

  return {
    elements: [html("div", { class: "toolbar" }, search), list],
    load: () => get("events", { kind, limit: 300 }),
    show(events) {
      all = events;
      draw();
    },
  };
}
