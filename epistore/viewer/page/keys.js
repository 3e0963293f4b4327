// One key for each act. A button with the act's name as its id does the same.

import { byId } from "./dom.js";

/** @typedef {{ key: string, act: (isLarge: boolean) => unknown, repeats?: boolean }} Command */

/** @param {Record<string, Command>} commands */
export function bindKeys(commands) {
  for (const [id, { act }] of Object.entries(commands)) {
    const button = document.getElementById(id);
    if (!(button instanceof HTMLButtonElement)) continue;
    button.onclick = ({ detail: clicks, shiftKey }) => {
      if (clicks) button.blur(); // or a stray Enter would press it again
      act(shiftKey);
    };
  }
  addEventListener("keydown", (event) => {
    const target = /** @type {HTMLElement} */ (event.target);
    if (event.ctrlKey || event.metaKey || event.altKey || target.closest("dialog")) return;
    if (target.matches("input, select")) {
      if (event.key === "Escape") target.blur();
      return;
    }
    const pressed = event.key.toLowerCase().replace("=", "+"); // they share a key on many keyboards
    const [id, command] = Object.entries(commands).find(([, { key }]) => key === pressed) ?? [];
    if (!id || !command) return;
    event.preventDefault();
    const isDisabled = document.getElementById(id)?.matches(":disabled");
    if (!isDisabled && (command.repeats || !event.repeat)) command.act(event.shiftKey);
  });
  // A menu that was used with the mouse would else keep the arrows and letters for itself.
  let usesMouse = false;
  addEventListener("pointerdown", () => (usesMouse = true), true);
  addEventListener("keydown", () => (usesMouse = false), true);
  addEventListener("change", ({ target }) => {
    if (usesMouse && target instanceof HTMLElement && target.matches("select, [type=checkbox]")) {
      byId("list").focus();
    }
  });
}
