// A table that sorts by any column, and keeps its order when its rows are renewed.

import { html, replace } from "./dom.js";

const PAGE = 50;

// A column has a `label`, a `cell` function, perhaps a `class`, and `sortBy` if it can be sorted.
export class Table {
  element = html("div", { class: "scrolls" });
  #columns;
  #sorted;
  #descends = true;
  #shown = PAGE;
  #rows = [];
  #whenEmpty;

  constructor(columns, sortedLabel) {
    this.#columns = columns.filter(Boolean);
    this.#sorted = this.#columns.find((column) => column.label === sortedLabel);
  }

  show(rows, whenEmpty) {
    this.#rows = rows;
    this.#whenEmpty = whenEmpty;
    this.#draw();
    return this.element;
  }

  #draw() {
    if (this.#rows.length === 0) return replace(this.element, this.#whenEmpty);
    const head = html("thead", {}, html("tr", {}, this.#columns.map((column) => this.#heading(column))));
    const body = html("tbody", {}, this.#inOrder().slice(0, this.#shown).map((row) => this.#row(row)));
    replace(this.element, html("table", {}, head, body), this.#more());
  }

  #inOrder() {
    if (!this.#sorted) return this.#rows;
    const key = this.#sorted.sortBy;
    const direction = this.#descends ? -1 : 1;
    return this.#rows.toSorted((one, other) => {
      const [a, b] = [key(one), key(other)];
      return direction * (typeof a === "string" ? a.localeCompare(b) : a - b);
    });
  }

  #heading(column) {
    if (!column.sortBy) {
      const label = html("span", { class: column.class === "actions" && "unseen" }, column.label);
      return html("th", { scope: "col", class: column.class }, label);
    }
    const order = column === this.#sorted && (this.#descends ? "descending" : "ascending");
    const button = html("button", { "data-key": column.label, click: () => this.#sort(column) }, column.label);
    return html("th", { scope: "col", class: `sorts ${column.class ?? ""}`, "aria-sort": order }, button);
  }

  #sort(column) {
    // Of numbers the largest come first, and of names the earliest.
    this.#descends = column === this.#sorted ? !this.#descends : typeof column.sortBy(this.#rows[0]) !== "string";
    this.#sorted = column;
    this.#draw();
  }

  #row(row) {
    const cell = (column) => html("td", { class: column.class, "data-label": column.label }, column.cell(row));
    return html("tr", {}, this.#columns.map(cell));
  }

  #more() {
    const left = this.#rows.length - this.#shown;
    if (left <= 0) return null;
    const click = () => {
      this.#shown += 4 * PAGE;
      this.#draw();
    };
    const label = `Show ${Math.min(left, 4 * PAGE)} more`;
    return html("div", { class: "more" }, html("button", { class: "quiet", "data-key": "more", click }, label));
  }
}
