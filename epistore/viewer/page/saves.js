// Changes show at once, and are saved one after another. One that fails waits, and is never lost.

/** @import { Change, Episode, Mark, Row } from "./types" */
import * as api from "./api.js";
import { byId, make } from "./dom.js";
import { overlaid } from "./spans.js";
import { counted, errorText } from "./wording.js";

const RETRY_MILLISECONDS = 2000;
const LISTED_WHEN_WAITING = 6;
// A reply that is older than this many saves has long been replaced by a newer one.
const SAVES_LAID_OVER = 50;

export class Saves extends EventTarget {
  /** @type {Change[]} */
  #waiting;
  /** @type {{ change: Change, version: number }[]} */
  #saved = [];
  /** @type {Change[]} */
  #undoable = [];
  /** @type {unknown} Why the first that waits was not saved. */
  #failure = null;
  /** @type {Promise<void> | null} */
  #sending = null;
  #storageKey;

  /** @param {string} path The store's. What waits outlives a reload of the tab. */
  constructor(path) {
    super();
    this.#storageKey = `unsaved changes of ${path}`;
    this.#waiting = JSON.parse(sessionStorage.getItem(this.#storageKey) ?? "[]");
    byId("discard").onclick = () => this.#settle(null);
    byId("overwrite").onclick = () => {
      if (this.#failure instanceof api.Conflict) this.#settle(this.#failure.overwriting);
    };
    addEventListener("beforeunload", (event) => {
      if (this.#waiting.length) event.preventDefault();
    });
    setInterval(() => this.#send(), RETRY_MILLISECONDS);
    this.#send();
  }

  /** @param {Change} change */
  add(change) {
    this.#undoable.push(change);
    this.#waiting.push(change);
    this.#changed();
  }

  get canUndo() {
    return this.#undoable.length > 0;
  }

  /** Returns the change that was taken back. */
  undo() {
    const change = this.#undoable.pop();
    if (!change) return null;
    // Even one that failed is reversed and not dropped: it may be only its reply that was lost.
    this.#waiting.push({
      summary: `Undo: ${change.summary}`,
      attrs: change.attrs.map(reversed),
      labels: change.labels.map(reversed),
    });
    this.#changed();
    return change;
  }

  /**
   * A row's marks with the changes that it does not know of yet.
   * @param {Row} row
   * @returns {Record<Mark, unknown>}
   */
  marks(row) {
    const marks = { ...row.marks };
    for (const change of this.#since(row.version)) {
      for (const { id, name, after } of change.attrs) if (id === row.id) marks[name] = after;
    }
    return marks;
  }

  /**
   * Likewise, an episode's bands.
   * @param {Episode} episode
   */
  bands(episode) {
    const bands = new Map(episode.bands);
    for (const { id, field, after } of this.#since(episode.version).flatMap((c) => c.labels)) {
      if (id === episode.id) bands.set(field, overlaid(bands.get(field) ?? [], after));
    }
    return bands;
  }

  /** Waits until all is saved, or something has failed. */
  async settled() {
    while (this.#sending) await this.#sending;
  }

  /** @param {number} version */
  #since(version) {
    const saved = this.#saved.filter((each) => each.version > version);
    return [...saved.map((each) => each.change), ...this.#waiting];
  }

  #send() {
    const change = this.#waiting[0];
    if (change && !(this.#failure instanceof api.Conflict)) this.#sending ??= this.#save(change);
  }

  /** @param {Change} change */
  async #save(change) {
    try {
      const { version } = await api.save(change);
      this.#saved = [...this.#saved.slice(-SAVES_LAID_OVER), { change, version }];
      this.#waiting = this.#waiting.filter((each) => each !== change);
      this.#failure = null;
    } catch (error) {
      if (this.#waiting[0] === change) this.#failure = error;
    }
    this.#sending = null;
    if (this.#failure) return this.#render();
    this.#changed();
    this.dispatchEvent(new Event("saved"));
  }

  /** @param {Change | null} replacement What takes the place of the change that failed. */
  #settle(replacement) {
    const failed = this.#waiting[0];
    const replaced = (/** @type {Change} */ each) => (each === failed ? (replacement ?? []) : each);
    this.#waiting = this.#waiting.flatMap(replaced);
    this.#undoable = this.#undoable.flatMap(replaced);
    this.#failure = null;
    this.#changed();
  }

  #changed() {
    this.#send();
    this.#render();
    this.dispatchEvent(new Event("change"));
    try {
      sessionStorage.setItem(this.#storageKey, JSON.stringify(this.#waiting));
    } catch {
      // Rejecting very many episodes is over the browser's quota. Leaving the page still warns.
    }
  }

  #render() {
    const [isConflict, count] = [this.#failure instanceof api.Conflict, this.#waiting.length];
    const last = this.#saved.at(-1)?.change.summary;
    const status = byId("save-status");
    status.dataset.state = this.#failure ? "failed" : count ? "saving" : "saved";
    status.textContent = this.#failure
      ? "Not saved"
      : count
        ? "Saving…"
        : last
          ? `Saved. ${last}`
          : "";
    byId("unsaved").hidden = !this.#failure;
    byId("overwrite").hidden = !isConflict;
    if (!this.#failure) return;
    byId("unsaved-title").textContent = `${counted(count, "change")} not saved`;
    byId("unsaved-cause").textContent =
      errorText(this.#failure) + (isConflict ? "" : " The page keeps trying.");
    byId("discard").textContent = count > 1 ? "Discard the first" : "Discard";
    const listed = this.#waiting.slice(0, LISTED_WHEN_WAITING).map((each) => each.summary);
    if (count > listed.length) listed.push(`and ${count - listed.length} more`);
    byId("unsaved-list").replaceChildren(...listed.map((text) => make("li", {}, text)));
  }
}

/**
 * @template {{ before: unknown, after: unknown }} Part
 * @param {Part} part
 * @returns {Part}
 */
const reversed = (part) => ({ ...part, before: part.after, after: part.before });
