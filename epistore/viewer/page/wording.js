/** @param {number} value */
export const numeral = (value) => value.toLocaleString("en");

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${numeral(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * With the last step, and not the one after it, since that is the one that a person saw.
 * @param {number} start
 * @param {number} stop
 */
export const stepsText = (start, stop) =>
  stop - start === 1 ? `step ${numeral(start)}` : `steps ${numeral(start)}–${numeral(stop - 1)}`;

/** @param {string} kind */
export const kindText = (kind) => kind.replaceAll("_", " ");

/** @param {number} severity What its colour goes by. */
export const severityText = (severity) => (severity >= 0.6 ? "high" : "moderate");

/** @param {unknown} task */
export const taskText = (task) =>
  typeof task === "string" ? task : task === null ? "" : JSON.stringify(task);

/** @param {unknown} error */
export const errorText = (error) => (error instanceof Error ? error.message : String(error));
