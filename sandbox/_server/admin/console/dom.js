// Making elements. A string always becomes a text node, and is never parsed.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, value);
    } else if (value !== undefined && value !== null && value !== false) {
      element.setAttribute(name, value);
    }
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// The keyboard's focus passes to the new element that has the same `data-key`.
export function replace(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children.flat().filter(Boolean));
  if (key) {
    parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  }
}

export function empty(title, advice) {
  return html("div", { class: "empty" }, html("h2", {}, title), html("p", { class: "muted" }, advice));
}

export function badge(text, kind = text) {
  return html("span", { class: `badge ${kind}` }, text);
}

export function card(title, aside, content) {
  const heading = html("div", { class: "heading" }, html("h2", {}, title), aside);
  return html("section", { class: "card" }, heading, content);
}

export function tile(label, value, note) {
  const parts = [html("span", { class: "muted" }, label), html("strong", {}, value)];
  return html("div", { class: "card tile" }, parts, note && html("span", { class: "muted small" }, note));
}

export function select(label, choices, change) {
  const options = Object.entries(choices).map(([value, text]) => html("option", { value }, text));
  return html("select", { "aria-label": label, change }, options);
}

export function searchBox(placeholder, input, value) {
  return html("input", { type: "search", "aria-label": "Search", placeholder, spellcheck: "false", input, value });
}

// Whether each word of the query occurs in one of the texts.
export function matches(query, ...texts) {
  const all = texts.join(" ").toLowerCase();
  return query.toLowerCase().split(/\s+/).every((word) => all.includes(word));
}
