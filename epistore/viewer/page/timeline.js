// One time axis, with the findings, the bands and the curves of an episode on it.

/** @import { Episode, Finding, Span } from "./types" */
import { Chart } from "./chart.js";
import { byId, make } from "./dom.js";
import { within } from "./spans.js";
import { kindText, numeral, severityText, stepsText } from "./wording.js";

/** @typedef {[start: number, stop: number]} Steps */

// About one for each pixel. A field that changes more often is drawn no finer.
const MAX_BANDS = 1200;
const MAX_TICKS = 10;
const MIN_STEPS_IN_SIGHT = 20;
// A press that moves less is a click.
const MIN_DRAG_PIXELS = 4;

export class Timeline {
  /** @type {Steps | null} What masking and labelling apply to. */
  selection = null;
  /** @type {Steps} */
  #inSight;
  #length;
  #step = 0;
  /** @type {Finding[]} */
  #findings = [];
  /** @type {Map<string, Span[]>} */
  #bands = new Map();
  #charts;
  #seek;
  #onChange;

  /**
   * @param {Episode} episode
   * @param {(step: number) => void} seek
   * @param {() => void} onChange Of the selection or the zoom.
   */
  constructor(episode, seek, onChange) {
    this.#length = episode.length;
    this.#inSight = [0, episode.length];
    this.#seek = seek;
    this.#onChange = onChange;
    this.#charts = episode.curves.map((field) => new Chart(episode.id, field));
    byId("charts").replaceChildren(...this.#charts.map((chart) => chart.element));
    byId("tracks").onpointerdown = (event) => this.#press(event);
    byId("ruler").ariaValueMax = String(episode.length - 1);
    this.#zoomTo(0, episode.length);
  }

  get isZoomed() {
    return this.#inSight[1] - this.#inSight[0] < this.#length;
  }

  /**
   * @param {Finding[]} findings
   * @param {Map<string, Span[]>} bands
   */
  show(findings, bands) {
    this.#findings = findings;
    this.#bands = bands;
    this.#drawBands();
  }

  /** @param {number} step */
  showStep(step) {
    this.#step = step;
    const [start, stop] = this.#inSight;
    if (step < start || step >= stop) {
      const first = step < start ? step - Math.floor((stop - start) / 2) : step;
      this.#zoomTo(first, first + stop - start);
    }
    byId("tracks").style.setProperty("--playhead", this.#share(step + 0.5));
    byId("ruler").ariaValueNow = String(step);
    for (const chart of this.#charts) chart.showStep(step);
  }

  /** @param {Steps | null} steps */
  select(steps) {
    this.selection = steps;
    this.#drawSelection();
    this.#onChange();
  }

  /** In on the selection, or else on the step; and out again. */
  toggleZoom() {
    const reach = Math.floor(this.#length / 20);
    const [start, stop] = this.selection ?? [this.#step - reach, this.#step + reach + 1];
    const margin = Math.ceil(
      Math.max((stop - start) / 10, (MIN_STEPS_IN_SIGHT - stop + start) / 2),
    );
    if (this.isZoomed) this.#zoomTo(0, this.#length);
    else this.#zoomTo(start - margin, stop + margin);
    if (this.#step < this.#inSight[0] || this.#step >= this.#inSight[1]) this.#seek(start);
    else this.showStep(this.#step);
    this.#onChange();
  }

  /** Goes to the one after the selected one, or else to the worst. */
  nextFinding(findings = this.#findings) {
    const ranges = [...new Set(findings.map(({ start, stop }) => JSON.stringify([start, stop])))];
    const next = ranges[(ranges.indexOf(JSON.stringify(this.selection)) + 1) % ranges.length];
    if (!next) return;
    const [start, stop] = JSON.parse(next);
    this.select([start, stop]);
    this.#seek(start);
  }

  redraw() {
    for (const chart of this.#charts) chart.redraw();
  }

  close() {
    for (const chart of this.#charts) chart.close();
  }

  /** @type {(start: number, stop: number) => void} */
  #zoomTo(start, stop) {
    const count = Math.min(stop - start, this.#length);
    const first = Math.max(0, Math.min(start, this.#length - count));
    this.#inSight = [first, first + count];
    for (const chart of this.#charts) chart.showSteps(this.#inSight);
    this.#drawRuler();
    this.#drawBands();
    this.#drawSelection();
  }

  /** @param {PointerEvent} press A drag scrubs, and below the ruler it selects. So does a click on a band. */
  #press(press) {
    const [tracks, ruler] = [byId("tracks"), byId("ruler")];
    const { left, width } = ruler.getBoundingClientRect();
    const target = /** @type {Element} */ (press.target);
    if (press.button !== 0 || press.clientX < left || target.closest("button")) return;
    const stepAt = (/** @type {PointerEvent} */ event) => {
      const [start, stop] = this.#inSight;
      const step = start + Math.floor(((event.clientX - left) / width) * (stop - start));
      return Math.max(start, Math.min(step, stop - 1));
    };
    const first = stepAt(press);
    let isDragging = false;
    this.#seek(first);
    tracks.setPointerCapture(press.pointerId);
    tracks.onpointermove = (event) => {
      const step = stepAt(event);
      isDragging ||= Math.abs(event.clientX - press.clientX) >= MIN_DRAG_PIXELS;
      this.#seek(step);
      if (isDragging && !ruler.contains(target)) {
        this.select([Math.min(first, step), Math.max(first, step) + 1]);
      }
    };
    tracks.onlostpointercapture = () => {
      tracks.onpointermove = null;
      const band = target instanceof HTMLElement && target.dataset.steps;
      if (band && !isDragging) this.select(JSON.parse(band));
    };
  }

  /** @param {number} step How far along the axis its left edge is. */
  #share(step) {
    const [start, stop] = this.#inSight;
    return `${100 * Math.max(0, Math.min((step - start) / (stop - start), 1))}%`;
  }

  /** @type {(element: HTMLElement, start: number, stop: number) => HTMLElement} */
  #placed(element, start, stop) {
    element.hidden = stop <= this.#inSight[0] || start >= this.#inSight[1];
    element.style.left = this.#share(start);
    element.style.width = `calc(${this.#share(stop)} - ${this.#share(start)})`;
    return element;
  }

  #drawSelection() {
    const [start, stop] = this.selection ?? [0, 0];
    this.#placed(byId("selection"), start, stop);
  }

  #drawRuler() {
    const [start, stop] = this.#inSight;
    const least = Math.max(1, (stop - start) / MAX_TICKS);
    const power = 10 ** Math.floor(Math.log10(least));
    const gap = power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
    const ticks = [];
    for (let step = Math.ceil(start / gap) * gap; step < stop - gap / 3; step += gap) {
      const tick = make("span", {}, numeral(step));
      tick.style.left = this.#share(step + 0.5);
      ticks.push(tick);
    }
    byId("ruler").replaceChildren(...ticks);
  }

  #drawBands() {
    const bands = [...this.#bands].flatMap(([field, spans]) => this.#bandTrack(field, spans));
    const alike = Map.groupBy(this.#findings, ({ kind, field }) => `${kind} ${field}`);
    const findings = [...alike.values()].map((each) => this.#findingsTrack(each));
    byId("bands").replaceChildren(...findings, ...bands);
  }

  /** @param {Finding[]} findings Of one kind and field, the worst first. */
  #findingsTrack(findings) {
    const [{ kind, severity, message }] = findings;
    const marks = findings.map(({ start, stop, message }) =>
      this.#placed(make("i", { title: `${stepsText(start, stop)}: ${message}` }), start, stop),
    );
    const name = kindText(kind) + (findings.length > 1 ? ` ×${findings.length}` : "");
    const track = make(
      "button",
      { className: "track finding" },
      make("span", { className: "side" }, make("span", { className: "chip" }, name)),
      make("span", { className: "lane" }, ...marks, make("p", {}, message)),
    );
    track.dataset.severity = severityText(severity);
    track.onclick = ({ target }) => {
      const clicked = findings.filter((_, at) => marks[at] === target);
      this.nextFinding(clicked.length ? clicked : findings);
    };
    return track;
  }

  /**
   * None for a field that has nothing to show in this episode.
   * @param {string} field
   * @param {Span[]} spans
   */
  #bandTrack(field, spans) {
    const isMasks = field === "masks";
    const marked = spans.filter(([, , value]) => Boolean(value) !== isMasks);
    if (!marked.length) return [];
    const [first, end] = this.#inSight;
    const lane = make("div", { className: "lane" });
    let drawnTo = -Infinity;
    for (const [start, stop, value] of within(marked, first, end)) {
      if (stop < drawnTo + (end - first) / MAX_BANDS) continue;
      drawnTo = stop;
      const text = typeof value === "string" ? value : "";
      const title = `${text || (isMasks ? "masked" : field)}: ${stepsText(start, stop)}`;
      const band = make("span", { className: isMasks ? "band masked" : "band", title }, text);
      band.style.setProperty("--hue", String(hueOf(text || field)));
      band.dataset.steps = JSON.stringify([start, stop]);
      lane.append(this.#placed(band, start, stop));
    }
    const name = make("h3", { className: "side", title: field }, isMasks ? "masked" : field);
    return [make("section", { className: "track", ariaLabel: field }, name, lane)];
  }
}

/**
 * The same for the same text in every episode. From green to violet, as findings are red or amber.
 * @param {string} text
 */
function hueOf(text) {
  let hash = 0;
  for (const letter of text.slice(0, 100)) hash = (hash * 31 + letter.charCodeAt(0)) % 9973;
  return 125 + (hash % 210);
}
