// Plots over time. They are drawn in a square of 100 that is stretched to fit, so their labels are ordinary text.

import { card, empty, html, svg } from "./dom.js";
import * as format from "./format.js";

const STRETCHED = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };

// The top of the scale: a round number whose half is round too.
function ceiling(highest, isBinary) {
  if (isBinary) return 2 ** Math.ceil(Math.log2(highest));
  const power = 10 ** Math.floor(Math.log10(highest));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= highest * 0.999);
}

function line(values, top) {
  const last = Math.max(values.length - 1, 1);
  const path = `M${values.map((value, index) => `${(100 * index) / last},${100 - (100 * value) / top}`).join("L")}`;
  return [svg("path", { class: "area", d: `${path}V100H0Z` }), svg("path", { class: "line", d: path })];
}

function bars(values, top) {
  const step = 100 / values.length;
  return values.map((value, index) => {
    const height = (100 * value) / top;
    return svg("rect", { class: "bar", x: step * (index + 0.15), width: step * 0.7, y: 100 - height, height });
  });
}

export function trend(values, top) {
  const drawn = values.length > 1 ? line(values, Math.max(top, ...values)) : [];
  return svg("svg", { ...STRETCHED, class: "trend", "aria-hidden": "true" }, drawn);
}

// `points` are pairs of a time and a value, evenly spaced. `least` is the lowest top that the scale may have.
export function plot(title, points, { show, least, when = format.clock, hasBars = false }) {
  const values = points.map(([, value]) => value);
  const top = ceiling(Math.max(least, ...values), show === format.bytes);
  const peak = `peak ${show(Math.max(...values))}`;
  const reading = html("span", { class: "muted small" }, peak);
  const cursor = svg("line", { class: "cursor", y1: 0, y2: 100, visibility: "hidden" });

  function pointermove(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const share = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999);
    const [time, value] = points[Math.floor(share * points.length)];
    reading.textContent = `${show(value)} at ${when(time)}`;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, 100 * share);
    cursor.setAttribute("visibility", "visible");
  }

  function pointerleave() {
    reading.textContent = peak;
    cursor.setAttribute("visibility", "hidden");
  }

  const grid = [0, 50, 100].map((y) => svg("line", { class: "grid", x1: 0, x2: 100, y1: y, y2: y }));
  const attributes = { ...STRETCHED, role: "img", "aria-label": `${title}, ${peak}`, pointermove, pointerleave };
  const picture = svg("svg", attributes, grid, (hasBars ? bars : line)(values, top), cursor);
  const scale = html("div", { class: "scale" }, [top, top / 2, 0].map((value) => html("span", {}, show(value))));
  const times = html("div", { class: "times" }, [points[0], points.at(-1)].map(([time]) => html("span", {}, when(time))));
  return card(title, reading, html("div", { class: hasBars ? "plot tall" : "plot" }, scale, picture, times));
}

export function plotOf(title, rows, field, options) {
  const points = rows.filter((row) => row[field] !== null).map((row) => [row.time, row[field]]);
  if (points.length < 2) return card(title, null, empty("Not measured", "It has no readings of this yet."));
  return plot(title, points, options);
}

export const CPU = { show: format.percent, least: 1 };
export const BYTES = { show: format.bytes, least: 2 ** 20 };
