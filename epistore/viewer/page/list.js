// The list of episodes. It holds all their ids in order, and makes only the rows that are in sight.

/** @import { Row } from "./types" */
/** @import { Saves } from "./saves.js" */
import * as api from "./api.js";
import { byId, make } from "./dom.js";
import { counted, kindText, severityText, taskText } from "./wording.js";

// In pixels. list.css has the same height for a row.
const ROW_HEIGHT = 72;
// Browsers cap an element's height, so past this one pixel of scrolling moves the rows by more.
const MAX_HEIGHT = 15e6;
const SPARE_ROWS = 4;

export class List {
  /** @type {string[]} The order stays as it is while episodes are judged, so that "next" holds. */
  ids = [];
  #current = "";
  /** @type {Map<string, { row: Row | null, isStale: boolean, element: HTMLElement }>} */
  #inSight = new Map();
  #isFetching = false;
  #scroller = byId("list");
  #saves;
  #choose;

  /**
   * @param {Saves} saves
   * @param {(id: string) => void} choose
   */
  constructor(saves, choose) {
    this.#saves = saves;
    this.#choose = choose;
    this.#scroller.onscroll = () => this.#layOut();
    new ResizeObserver(() => this.#layOut()).observe(this.#scroller);
    saves.addEventListener("change", () => this.#fillAll());
  }

  /** @param {string[]} ids */
  show(ids) {
    this.ids = ids;
    byId("rows").style.height = `${Math.min(ids.length * ROW_HEIGHT, MAX_HEIGHT)}px`;
    this.#scroller.scrollTop = 0;
    this.#layOut();
  }

  /** @param {string} id That of the open episode. */
  mark(id) {
    this.#current = id;
    this.#layOut();
  }

  /** @param {string} id Is marked, and scrolled to. */
  reveal(id) {
    const at = this.ids.indexOf(id);
    if (at >= 0) {
      // With a row to spare on each side, to see what comes next.
      const least = (at + 2) * ROW_HEIGHT - this.#scroller.clientHeight;
      const top = Math.min(Math.max(this.#top(), least), (at - 1) * ROW_HEIGHT);
      this.#scroller.scrollTop = top / this.#pixelsPerScrolled();
    }
    this.mark(id);
  }

  refresh() {
    for (const entry of this.#inSight.values()) entry.isStale = true;
    this.#fetch();
  }

  #pixelsPerScrolled() {
    const [full, visible] = [this.ids.length * ROW_HEIGHT, this.#scroller.clientHeight];
    return full > MAX_HEIGHT ? (full - visible) / (MAX_HEIGHT - visible) : 1;
  }

  #top() {
    return this.#scroller.scrollTop * this.#pixelsPerScrolled();
  }

  #layOut() {
    const top = this.#top();
    const first = Math.max(0, Math.floor(top / ROW_HEIGHT) - SPARE_ROWS);
    const stop = Math.ceil((top + this.#scroller.clientHeight) / ROW_HEIGHT) + SPARE_ROWS;
    const before = this.#inSight;
    this.#inSight = new Map();
    this.#scroller.removeAttribute("aria-activedescendant");
    this.ids.slice(first, stop).forEach((id, offset) => {
      const entry = before.get(id) ?? { row: null, isStale: true, element: this.#blankRow(id) };
      const [at, { element }] = [first + offset, entry];
      element.style.top = `${this.#scroller.scrollTop - top + at * ROW_HEIGHT}px`;
      Object.assign(element, {
        id: `row-${at}`,
        ariaSelected: String(id === this.#current),
        ariaPosInSet: String(at + 1),
        ariaSetSize: String(this.ids.length),
      });
      if (id === this.#current) this.#scroller.setAttribute("aria-activedescendant", element.id);
      this.#inSight.set(id, entry);
    });
    byId("rows").replaceChildren(...[...this.#inSight.values()].map((entry) => entry.element));
    this.#fetch();
  }

  /** One request at a time, so that fast scrolling asks only for where it stops. */
  async #fetch() {
    const stale = [...this.#inSight].filter(([, entry]) => entry.isStale);
    if (this.#isFetching || !stale.length) return;
    this.#isFetching = true;
    for (const [, entry] of stale) entry.isStale = false;
    const entries = new Map(stale);
    // A notice says when the server is gone, and the rows are refreshed when it is back.
    for (const row of await api.rows([...entries.keys()]).catch(() => [])) {
      Object.assign(entries.get(row.id) ?? {}, { row });
    }
    this.#isFetching = false;
    this.#fillAll();
    this.#fetch();
  }

  /** @param {string} id */
  #blankRow(id) {
    return make("div", { className: "row", role: "option", onclick: () => this.#choose(id) });
  }

  #fillAll() {
    for (const { row, element } of this.#inSight.values()) if (row) this.#fill(element, row);
  }

  /** @type {(element: HTMLElement, row: Row) => void} */
  #fill(element, row) {
    const { rejected, success, task } = this.#saves.marks(row);
    const facts = [counted(row.length, "step")];
    if (row.return !== null) facts.push(`return ${row.return}`);
    facts.push(...row.attrs.map(([name, text]) => `${name} ${text}`));
    const chips = [];
    if (rejected !== null) chips.push(chip(rejected ? "rejected" : "kept"));
    if (success !== null) chips.push(chip(success ? "success" : "failure"));
    for (const { kind, severity } of row.findings) {
      if (chips.some((each) => each.textContent === kindText(kind))) continue;
      chips.push(make("span", { className: "chip" }, kindText(kind)));
      chips[chips.length - 1].dataset.severity = severityText(severity);
    }
    const text = make(
      "div",
      {},
      make("p", { className: "name" }, make("b", {}, String(row.number)), " ", taskText(task)),
      make("p", { className: "facts", title: facts.join("\n") }, facts.join(" · ")),
      make("p", { className: "chips" }, ...chips),
    );
    const thumbnail =
      element.querySelector("img") ?? (row.hasCamera ? thumbnailOf(row.id) : undefined);
    element.replaceChildren(...(thumbnail ? [thumbnail] : []), text);
    element.classList.toggle("is-rejected", Boolean(rejected));
  }
}

/** @param {string} verdict */
const chip = (verdict) => make("span", { className: `chip ${verdict}` }, verdict);

/** @param {string} id It gives way to the open episode's frames. */
const thumbnailOf = (id) =>
  make("img", { alt: "", loading: "lazy", fetchPriority: "low", src: api.thumbnailAddress(id) });
