// Dialogs, and the short message that follows what they did.

import { html } from "./dom.js";

const TOAST_MILLISECONDS = 5000;
let toastTimer;

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_MILLISECONDS);
}

// `action` has a `label`, and a `run` that returns what to tell. If that fails, the dialog stays and says why.
export function openDialog({ title, content, action, aside, isWide }) {
  const problem = html("p", { class: "problem", role: "alert" });
  const close = html("button", { type: "button", autofocus: "", click: () => dialog.close() }, action ? "Cancel" : "Close");
  const confirm = action && html("button", { class: action.isHarmless ? "primary" : "danger" }, action.label);

  async function submit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      toast(await action.run());
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
      confirm.disabled = false;
    }
  }

  function closed() {
    dialog.remove();
    dispatchEvent(new Event("stale"));
  }

  const footer = html("footer", {}, aside, close, confirm);
  const form = html("form", { class: "stack", submit }, html("h2", {}, title), content, problem, footer);
  const dialog = html("dialog", { class: isWide && "wide", "aria-label": title, close: closed }, form);
  document.body.append(dialog);
  dialog.showModal();
  dialog.scrollTop = 0;
}

export function facts(pairs) {
  return html("dl", {}, pairs.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}
