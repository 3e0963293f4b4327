// What the page says of the store as a whole.

/** @import { Overview } from "./types" */
import { byId } from "./dom.js";
import { numeral } from "./wording.js";

/** @param {Overview} overview */
export function showOverview({ path, readOnly, episodes, reviewed, rejected, python, checks }) {
  const name = path.split("/").at(-1) ?? path;
  document.title = `${name} · epistore`;
  Object.assign(byId("store"), { textContent: name, title: path });
  Object.assign(byId("read-only"), { hidden: !readOnly, textContent: `Read-only: ${readOnly}` });
  byId("reject-all", HTMLButtonElement).disabled = Boolean(readOnly);
  byId("reviewed").textContent =
    `${numeral(reviewed)} of ${numeral(episodes)} reviewed` +
    (rejected ? `, ${numeral(rejected)} rejected` : "");
  byId("reviewed-share", HTMLProgressElement).value = episodes && reviewed / episodes;
  byId("python").textContent = python;
  byId("checking").hidden = !checks.running;
  byId("checking").textContent = `checking ${Math.floor(100 * checks.share)}%`;
  byId("checks-error").textContent = checks.error && `The checks stopped: ${checks.error}`;
}

byId("copy").onclick = async () => {
  await navigator.clipboard.writeText(byId("python").textContent ?? "");
  byId("copy").textContent = "Copied";
};
byId("copy").onblur = () => {
  byId("copy").textContent = "Copy";
};
