// The curves of one field, with a legend that has the values of the step shown.

/** @import { CurveField, Curves } from "./types" */
import * as api from "./api.js";
import { make } from "./dom.js";
import { errorText, numeral } from "./wording.js";

// In pixels. timeline.css leaves the same room for the axis, so that all tracks line up.
const AXIS_WIDTH = 52;
const LEGEND_LINE = 15;
const MIN_HEIGHT = 108;
// Legible on the light and the dark page. A wider field is shown this many dimensions at a time.
const COLOURS = [
  ...["#3b82d9", "#e08429", "#2fa36b", "#dc5a5a", "#9670d6", "#27a5b3", "#d664a8", "#a39a22"],
  ...["#82b1ea", "#b5703f", "#7cc15a", "#ee9a8c", "#6a6fe0", "#5f8f8b", "#b88fbd", "#8b919c"],
];

/** @param {number | null | undefined} value */
const valueText = (value) => {
  if (value === null || value === undefined) return "–";
  return Number.isInteger(value) && Math.abs(value) < 1e7 ? String(value) : precise(value, 4);
};

/** @type {(value: number, digits: number) => string} */
const precise = (value, digits) => {
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e6);
  return isPlain ? String(Number(value.toPrecision(digits))) : value.toExponential(1);
};

export class Chart {
  #id;
  #field;
  #firstDimension = 0;
  #steps = [0, 1];
  /** Until the cameras show a step, nothing is fetched: their first frames go first. */
  #step = -1;
  #isInSight = false;
  #isStale = true;
  #loading = new AbortController();
  /** @type {Curves | null} */
  #curves = null;
  /** @type {import("uplot") | null} */
  #plot = null;
  #legend = make("div", { className: "legend" });
  #area = make("div", { className: "chart" });
  /** @type {HTMLElement[]} */
  #values = [];
  #resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
  // A store may have hundreds of fields, so each is fetched when it is scrolled to.
  #scrolling = new IntersectionObserver((entries) => {
    this.#isInSight = entries.at(-1)?.isIntersecting ?? false;
    this.#load();
  });

  /**
   * @param {string} id
   * @param {CurveField} field
   */
  constructor(id, field) {
    this.#id = id;
    this.#field = field;
    const name = make("h3", { title: field.name }, field.name);
    const side = make("div", { className: "side" }, name, this.#legend);
    const isWide = field.dimensions > COLOURS.length;
    if (isWide) name.after(this.#pager());
    const lines = Math.min(field.dimensions, COLOURS.length) + (isWide ? 4 : 2);
    this.element = make("section", { className: "track", ariaLabel: field.name }, side, this.#area);
    this.element.style.height = `${Math.max(MIN_HEIGHT, lines * LEGEND_LINE)}px`;
    this.#resizing.observe(this.#area);
    this.#scrolling.observe(this.element);
  }

  /** @param {number[]} steps The start and stop of the time axis. */
  showSteps(steps) {
    this.#steps = steps;
    this.#reload();
  }

  /** @param {number} step */
  showStep(step) {
    this.#step = step;
    this.#load();
    const curves = this.#curves;
    this.#values.forEach((element, line) => {
      const value = curves?.lines[line][step - curves.steps[0]];
      element.textContent = curves?.width === 1 ? valueText(value) : "";
    });
  }

  redraw() {
    this.#plot?.redraw(false, true);
  }

  close() {
    this.#loading.abort();
    this.#resizing.disconnect();
    this.#scrolling.disconnect();
    this.#plot?.destroy();
  }

  #pager() {
    const { name, dimensions } = this.#field;
    const pager = make("select", { ariaLabel: `Dimensions of ${name}` });
    for (let first = 0; first < dimensions; first += COLOURS.length) {
      const last = Math.min(first + COLOURS.length, dimensions) - 1;
      pager.add(new Option(`${first}–${last} of ${numeral(dimensions)}`, String(first)));
    }
    pager.onchange = () => {
      this.#firstDimension = Number(pager.value);
      this.#reload();
    };
    return pager;
  }

  #reload() {
    this.#loading.abort();
    this.#loading = new AbortController();
    this.#isStale = true;
    this.#load();
  }

  async #load() {
    if (!this.#isInSight || !this.#isStale || this.#step < 0) return;
    this.#isStale = false;
    const { signal } = this.#loading;
    const dimensions = [this.#firstDimension, this.#firstDimension + COLOURS.length];
    const request = { id: this.#id, field: this.#field.name, steps: this.#steps, dimensions };
    const reply = await api.curves(request, signal).catch(errorText);
    if (signal.aborted) return;
    this.#plot?.destroy();
    this.#plot = null;
    if (typeof reply === "string") {
      this.#area.replaceChildren(make("p", { className: "problem" }, reply));
    } else {
      this.#draw(reply);
    }
  }

  /** @param {Curves} curves */
  #draw(curves) {
    const [start, stop] = this.#steps;
    const style = getComputedStyle(this.#area);
    const marks = curves.notFinite.map((step) => {
      const mark = make("i", { title: "NaN or infinite" });
      mark.style.left = `${(100 * (step + 0.5 - start)) / (stop - start)}%`;
      return mark;
    });
    this.#area.replaceChildren(make("div", { className: "not-finite" }, ...marks));
    /** @type {import("uplot").Options} */
    const options = {
      ...this.#size(),
      padding: [8, 0, 8, 0],
      legend: { show: false },
      cursor: { show: false },
      scales: { x: { time: false, range: [start - 0.5, stop - 0.5] } },
      axes: [
        { show: false },
        {
          size: AXIS_WIDTH,
          space: 24,
          gap: 6,
          font: `10px ${style.fontFamily}`,
          stroke: () => style.color,
          grid: { stroke: () => style.borderColor, width: 1 },
          ticks: { show: false },
          values: (_, ticks) => ticks.map((tick) => precise(tick, 5)),
        },
      ],
      series: [
        {},
        ...curves.names.map((_, line) => ({ stroke: COLOURS[line], width: 1.25, pxAlign: 0 })),
      ],
    };
    this.#plot = new uPlot(options, [curves.steps, ...curves.lines], this.#area);
    this.#curves = curves;
    this.#values = curves.names.map(() => make("data"));
    this.#legend.replaceChildren(...curves.names.map((name, line) => this.#key(name, line)));
    this.showStep(this.#step);
  }

  /**
   * @param {string} name
   * @param {number} line
   */
  #key(name, line) {
    const title = `${name}: click to show it alone`;
    const key = make("button", { title, ariaPressed: "false" }, make("span", {}, name));
    key.append(this.#values[line]);
    key.style.setProperty("--colour", COLOURS[line]);
    key.onclick = () => {
      const isAlone = key.ariaPressed === "false";
      [...this.#legend.children].forEach((each, at) => {
        each.ariaPressed = String(isAlone && at === line);
        this.#plot?.setSeries(at + 1, { show: !isAlone || at === line });
      });
    };
    return key;
  }

  #size() {
    return { width: this.#area.clientWidth, height: this.#area.clientHeight };
  }
}
