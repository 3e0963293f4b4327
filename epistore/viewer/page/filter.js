// The controls above the list.

/** @import { Filter, Overview } from "./types" */
import { remember, remembered } from "./address.js";
import { byId } from "./dom.js";
import { kindText, numeral } from "./wording.js";

const TYPING_PAUSE_MILLISECONDS = 200;

export class FilterForm {
  #search = byId("search", HTMLInputElement);
  #status = byId("status", HTMLSelectElement);
  #finding = byId("finding", HTMLSelectElement);
  #sort = byId("sort", HTMLSelectElement);
  #reverse = byId("reverse", HTMLInputElement);
  #changed;

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.#search.value = remembered("search");
    this.#status.value = remembered("status");
    this.#reverse.checked = Boolean(remembered("reverse"));
    offer(this.#finding, [], remembered("finding"));
    offer(this.#sort, [], remembered("sort"));
    let typing = 0;
    this.#changed = () => {
      clearTimeout(typing);
      remember({ ...this.value });
      onChange();
    };
    for (const control of [this.#status, this.#finding, this.#sort, this.#reverse]) {
      control.onchange = this.#changed;
    }
    this.#search.oninput = () => {
      clearTimeout(typing);
      typing = setTimeout(this.#changed, TYPING_PAUSE_MILLISECONDS);
    };
    this.#search.onkeydown = ({ key }) => {
      if (key === "Enter") byId("list").focus();
    };
  }

  /** @returns {Filter} */
  get value() {
    return {
      search: this.#search.value,
      status: this.#status.value,
      finding: this.#finding.value,
      sort: this.#sort.value,
      reverse: this.#reverse.checked ? "yes" : "",
    };
  }

  /** @type {(name: string, value: string) => void} */
  add(name, value) {
    const quoted = (/** @type {string} */ text) =>
      /^[^\s"=<>!~]+$/.test(text) ? text : `"${text.replaceAll('"', '""')}"`;
    // The server cuts a long value short, and then only its start is known.
    const term = value.endsWith("…") ? `~${quoted(value.slice(0, -1))}` : `=${quoted(value)}`;
    this.#search.value = `${this.#search.value} ${quoted(name)}${term}`.trim();
    this.#changed();
  }

  /** @param {Overview} overview */
  offerChoices({ columns, checks }) {
    const kinds = Object.entries(checks.kinds);
    offer(
      this.#finding,
      kinds.map(([kind, count]) => [kind, `${kindText(kind)} (${numeral(count)})`]),
    );
    offer(
      this.#sort,
      columns.map((name) => [name, `By ${name}`]),
    );
  }
}

/**
 * Replaces the options that are not in index.html, and keeps the choice even if it is not offered.
 * @param {HTMLSelectElement} select
 * @param {[value: string, text: string][]} choices
 */
function offer(select, choices, chosen = select.value) {
  const fixed = [...select.options].filter((option) => "fixed" in option.dataset);
  const options = [...fixed, ...choices.map(([value, text]) => new Option(text, value))];
  if (!options.some(({ value }) => value === chosen)) options.push(new Option(chosen, chosen));
  select.replaceChildren(...options);
  select.value = chosen;
}
