/** @import { Span } from "./types" */

/**
 * What spans hold of the steps `start` to `stop - 1`.
 * @param {Span[]} spans
 * @param {number} start
 * @param {number} stop
 * @returns {Span[]}
 */
export const within = (spans, start, stop) =>
  spans
    .filter(([from, to]) => from < stop && to > start)
    .map(([from, to, value]) => [Math.max(from, start), Math.min(to, stop), value]);

/**
 * The first and the last step of consecutive spans, as a range.
 * @param {Span[]} spans
 * @returns {[number, number]}
 */
const rangeOf = (spans) => [spans[0]?.[0] ?? 0, spans.at(-1)?.[1] ?? 0];

/**
 * Spans with consecutive others laid over them.
 * @param {Span[]} spans
 * @param {Span[]} others
 */
export function overlaid(spans, others) {
  const [start, stop] = rangeOf(others);
  return [...within(spans, 0, start), ...others, ...within(spans, stop, Infinity)];
}
